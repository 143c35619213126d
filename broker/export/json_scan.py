"""The kernel that finds the top-level members of values that are JSON objects.

Each value is judged alone, so a bad one costs only its own members. Arrow's JSON reader would
refuse the whole lot. A helper that fails returns the position `end + 1`.
"""

from tailrace._records.jit import Bytes, Table, helper, kernel
from tailrace._records.memory import copy, put8, u8, u32
from tailrace._records.validate import is_utf8

NULL, BOOLEAN, INTEGER, DOUBLE, STRING, NESTED = range(6)
ROW, KIND, NAME_BOUND, TEXT_BOUND, MEMBER_ROWS = range(5)
"""The rows of the table of members. A bound is where the member's bytes start."""

_QUOTE, _BACKSLASH, _COMMA, _COLON, _MINUS, _PLUS, _POINT = b'"\\,:-+.'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"
_SPACE, _TAB, _LINE_FEED, _RETURN, _BACKSPACE, _FORM_FEED, _SLASH = b" \t\n\r\b\f/"
_ZERO, _NINE, _A, _B, _E, _F, _N, _R, _T, _U = b"09abefnrtu"
_TRUE, _FALS, _NULL = (int.from_bytes(word) for word in (b"true", b"fals", b"null"))
_LOWER_CASE = 0x20
_HIGH_SURROGATE, _LOW_SURROGATE, _AFTER_SURROGATES = 0xD800, 0xDC00, 0xE000
_REPLACEMENT = 0xFFFD
_LARGEST = 2**63 - 1
_MAX_DEPTH = 62  # What is open is kept as the bits of one integer.
_NONE = -1


@helper
def _peek(data: Bytes, at: int, end: int) -> int:
    return u8(data, at) if at < end else _NONE


@helper
def _skip_space(data: Bytes, at: int, end: int) -> int:
    while _peek(data, at, end) in (_SPACE, _TAB, _LINE_FEED, _RETURN):
        at += 1
    return at


@helper
def _code_unit(data: Bytes, at: int, end: int) -> int:
    """What the `\\uXXXX` at `at` stands for, or _NONE."""
    if _peek(data, at, end) != _BACKSLASH or _peek(data, at + 1, end) != _U:
        return _NONE
    unit = 0
    for digit_at in range(at + 2, at + 6):
        byte = _peek(data, digit_at, end)
        if _ZERO <= byte <= _NINE:
            unit = unit << 4 | byte - _ZERO
        elif _A <= byte | _LOWER_CASE <= _F:
            unit = unit << 4 | (byte | _LOWER_CASE) - _A + 10
        else:
            return _NONE
    return unit


@helper
def _escaped(byte: int) -> int:
    """What a backslash and this byte stand for, or _NONE."""
    for letter, meant in (
        (_N, _LINE_FEED),
        (_T, _TAB),
        (_R, _RETURN),
        (_B, _BACKSPACE),
        (_F, _FORM_FEED),
    ):
        if byte == letter:
            return meant
    return byte if byte in (_QUOTE, _BACKSLASH, _SLASH) else _NONE


@helper
def _skip_string(data: Bytes, at: int, end: int) -> int:
    if _peek(data, at, end) != _QUOTE:
        return end + 1
    at += 1
    while at < end and u8(data, at) >= _SPACE:
        byte = u8(data, at)
        if byte == _QUOTE:
            return at + 1
        if byte == _BACKSLASH:
            if _escaped(_peek(data, at + 1, end)) == _NONE and _code_unit(data, at, end) == _NONE:
                break
            at += 1
        at += 1
    return end + 1


@helper
def _put_utf8(out: Bytes, at: int, point: int) -> int:
    if point < 0x80:
        return put8(out, at, point)
    more = 1 + (point >= 0x800) + (point >= 0x10000)
    at = put8(out, at, 0xFF80 >> more | point >> 6 * more)
    for left in range(more - 1, -1, -1):
        at = put8(out, at, 0x80 | point >> 6 * left & 0x3F)
    return at


@helper
def _put_string(out: Bytes, out_at: int, data: Bytes, at: int, end: int) -> int:
    """Write the text of a valid string, which never takes more bytes than the string did."""
    at, end = at + 1, end - 1
    while at < end:
        point = _code_unit(data, at, end)
        if u8(data, at) != _BACKSLASH:
            out_at, at = put8(out, out_at, u8(data, at)), at + 1
        elif point == _NONE:
            out_at, at = put8(out, out_at, _escaped(u8(data, at + 1))), at + 2
        else:
            at += 6
            low = _code_unit(data, at, end)
            if _HIGH_SURROGATE <= point < _LOW_SURROGATE <= low < _AFTER_SURROGATES:
                point = 0x10000 + (point - _HIGH_SURROGATE << 10) + low - _LOW_SURROGATE
                at += 6
            elif _HIGH_SURROGATE <= point < _AFTER_SURROGATES:
                point = _REPLACEMENT
            out_at = _put_utf8(out, out_at, point)
    return out_at


@helper
def _skip_digits(data: Bytes, at: int, end: int) -> int:
    start = at
    while _ZERO <= _peek(data, at, end) <= _NINE:
        at += 1
    return at if at > start else end + 1


@helper
def _skip_number(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Return its kind too. A whole number that does not fit 64 bits is a DOUBLE."""
    negative = _peek(data, at, end) == _MINUS
    start = at + negative
    at = start + 1 if _peek(data, start, end) == _ZERO else _skip_digits(data, start, end)
    kind, magnitude = INTEGER, 0
    for digit_at in range(start, min(at, end)):
        digit = u8(data, digit_at) - _ZERO
        if not 0 <= magnitude <= (_LARGEST - max(digit - negative, 0)) // 10:
            kind = DOUBLE
            break
        magnitude = magnitude * 10 + digit
    if _peek(data, at, end) == _POINT:
        kind, at = DOUBLE, _skip_digits(data, at + 1, end)
    if _peek(data, at, end) | _LOWER_CASE == _E:
        signed = _peek(data, at + 1, end) in (_PLUS, _MINUS)
        kind, at = DOUBLE, _skip_digits(data, at + 1 + signed, end)
    return kind, at


@helper
def _skip_scalar(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Return its kind too."""
    if _peek(data, at, end) == _QUOTE:
        return STRING, _skip_string(data, at, end)
    word = u32(data, at) if end - at >= 4 else _NONE
    if word in (_NULL, _TRUE):
        return NULL if word == _NULL else BOOLEAN, at + 4
    if word == _FALS and _peek(data, at + 4, end) == _E:
        return BOOLEAN, at + 5
    return _skip_number(data, at, end)


@helper
def _skip_colon(data: Bytes, at: int, end: int) -> int:
    at = _skip_space(data, at, end)
    return _skip_space(data, at + 1, end) if _peek(data, at, end) == _COLON else end + 1


@helper
def _skip_value(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Return its kind too."""
    kind = depth = objects = 0
    while at < end:
        if objects & 1:
            at = _skip_colon(data, _skip_string(data, at, end), end)
        byte = _peek(data, at, end)
        if byte in (_OPEN_OBJECT, _OPEN_ARRAY) and depth < _MAX_DEPTH:
            depth, objects = depth + 1, objects << 1 | (byte == _OPEN_OBJECT)
            at = _skip_space(data, at + 1, end)
            if _peek(data, at, end) not in (_CLOSE_OBJECT, _CLOSE_ARRAY):
                continue
        else:
            kind, at = _skip_scalar(data, at, end)
        while depth:
            at = _skip_space(data, at, end)
            if _peek(data, at, end) != (_CLOSE_OBJECT if objects & 1 else _CLOSE_ARRAY):
                break
            kind, depth, objects, at = NESTED, depth - 1, objects >> 1, at + 1
        if not depth:
            return kind, at
        if _peek(data, at, end) != _COMMA:
            break
        at = _skip_space(data, at + 1, end)
    return kind, end + 1


@kernel
def scan_objects(data: Bytes, bounds: Table, members: Table, names: Bytes, texts: Bytes) -> int:
    """List the members of the values that lie between the `bounds`, and return their number.

    `members` needs a column for each colon in `data`, and one more. `names` and `texts` need the
    size of `data`. A string's text is unescaped, and any other is as it was written.
    """
    count = members[NAME_BOUND, 0] = members[TEXT_BOUND, 0] = 0
    for row in range(bounds.shape[1] - 1):
        start, end, before = bounds[0, row], bounds[0, row + 1], count
        at, expected = _skip_space(data, start, end), _OPEN_OBJECT
        while _peek(data, at, end) == expected:
            name_at, expected = _skip_space(data, at + 1, end), _COMMA
            name_end = _skip_string(data, name_at, end)
            text_at = _skip_colon(data, name_end, end)
            kind, at = _skip_value(data, text_at, end)
            if at > end:
                break
            members[ROW, count], members[KIND, count] = row, kind
            name_to, text_to = members[NAME_BOUND, count], members[TEXT_BOUND, count]
            count += 1
            members[NAME_BOUND, count] = _put_string(names, name_to, data, name_at, name_end)
            if kind == STRING:
                members[TEXT_BOUND, count] = _put_string(texts, text_to, data, text_at, at)
            else:
                members[TEXT_BOUND, count] = copy(texts, text_to, data, text_at, at - text_at)
            at = _skip_space(data, at, end)
        closed = _peek(data, at, end) == _CLOSE_OBJECT and _skip_space(data, at + 1, end) == end
        if not (closed and is_utf8(data, start, end)):
            count = before
    return count
