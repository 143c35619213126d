"""Refuses the classes whose objects would not be read back as they were sent."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from enum import Enum
from typing import Any

import msgspec

MAX_KNOWN_TYPES = 1000
_SCALARS = frozenset({str, int, float, bool, type(None), bytes, datetime})
_APPLICATION_DATA = frozenset({"default", "metadata", "config", "expected", "custom_error_context"})
"""The keys of a core schema whose values are no schemas, although they may look like one."""


def is_array_type(kind: Any) -> bool:
    numpy = sys.modules.get("numpy")  # An application that has an array has imported it.
    return bool(numpy) and isinstance(kind, type) and issubclass(kind, numpy.ndarray)  # type: ignore[union-attr]


# attrs


def check_attributes(kind: type) -> None:
    """msgspec leaves out a private attribute, so one must be no part of the object's value."""
    for each in getattr(kind, "__attrs_attrs__", ()):
        if each.name.startswith("_") and (each.init or each.eq):
            raise TypeError(
                f"the private attribute {each.name} of {kind.__qualname__} would not be stored; "
                "rename it, or if it is only a cache, give it init=False and eq=False"
            )


def check_inner_attributes(value: object, *, in_keys: bool) -> None:
    """Look at each class in a value that msgspec has encoded, and that therefore has no cycle."""
    found: list[Any] = [value]
    for each in found:
        kind: type = type(each)
        if kind in _SCALARS:
            continue
        if kind is dict:
            found += (*each, *each.values()) if in_keys else each.values()
        else:
            found += _parts_getter(kind)(each)


@functools.lru_cache(MAX_KNOWN_TYPES)
def _parts_getter(kind: type) -> Callable[[Any], Iterable[object]]:
    """Return the function that lists what msgspec encodes of an object of that type."""
    if issubclass(kind, dict):
        return dict.items
    if issubclass(kind, list | tuple | set | frozenset):
        return iter
    if issubclass(kind, msgspec.Struct):
        return msgspec.structs.astuple
    if issubclass(kind, Enum):
        return lambda member: [member.value]
    if is_array_type(kind):
        return lambda array: [array.tolist()] if array.dtype.hasobject else []
    if dataclasses.is_dataclass(kind):
        names = [each.name for each in dataclasses.fields(kind)]
        return lambda value: [getattr(value, name, None) for name in names]
    if (attributes := getattr(kind, "__attrs_attrs__", None)) is None:
        return lambda _: ()
    check_attributes(kind)
    declared = {each.name for each in attributes}
    return lambda value: [
        getattr(value, name, None)
        for name in declared.union(getattr(value, "__dict__", ()))
        if not name.startswith("_")
    ]


# pydantic


@functools.lru_cache(MAX_KNOWN_TYPES)
def serializer_of(model: Any) -> Any:
    """Return the model's serializer, unless a field that it writes would be read as another."""
    for fields, by_alias in _field_sets_of(model):
        renamed = {name for name, field in fields.items() if name not in _read_as(field, name)}
        for name, field in () if by_alias else fields.items():
            for alias in renamed.intersection(_read_as(field, name)):
                raise TypeError(
                    f"its field {alias} would be read back as {name}, which has that alias; "
                    "set serialize_by_alias=True in its model_config"
                )
    return model.__pydantic_serializer__


@functools.lru_cache(MAX_KNOWN_TYPES)
def validator_of(model: Any) -> Any:
    """Return the model's validator, unless it would miss a field that the model has written."""
    for fields, by_alias in _field_sets_of(model):
        for name, field in fields.items() if by_alias else ():
            if (alias := field.get("serialization_alias", name)) not in (
                name,
                *_read_as(field, name),
            ):
                raise TypeError(
                    f"its field {name} is written as {alias!r}, and is not read by that name; give "
                    "the field an `alias`, or add that name to its `validation_alias`"
                )
    return model.__pydantic_validator__


def _read_as(field: Any, name: str) -> list[str]:
    """Return the keys that a field is read from. Its alias is a key, a path, or several paths."""
    if isinstance(alias := field.get("validation_alias", name), str):
        return [alias]
    paths = alias if isinstance(alias[0], list) else [alias]
    return [path[0] for path in paths if len(path) == 1]


def _field_sets_of(model: Any) -> Iterator[tuple[dict[str, Any], bool]]:
    """Leave out the fields that are not written. `dict` has pydantic build a deferred schema."""
    for fields, by_alias in _field_sets(dict(model.__pydantic_core_schema__), by_alias=False):
        yield {n: f for n, f in fields.items() if not f.get("serialization_exclude")}, by_alias


def _field_sets(schema: object, *, by_alias: bool) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yield the fields of each class in a core schema, and whether they are written by alias.

    A schema has no cycle, since it names a recursive model by reference.
    """
    if isinstance(schema, dict) and isinstance(kind := schema.get("type"), str):
        if "config" in schema:
            by_alias = schema["config"].get("serialize_by_alias", False)
        if kind in ("model-fields", "typed-dict"):
            yield schema["fields"], by_alias
        elif kind == "dataclass-args":
            yield {each["name"]: each for each in schema["fields"]}, by_alias
        schema = [each for key, each in schema.items() if key not in _APPLICATION_DATA]
    elif isinstance(schema, dict):
        schema = list(schema.values())
    for each in schema if isinstance(schema, list | tuple) else ():
        yield from _field_sets(each, by_alias=by_alias)
