"""The one place where a scenario's clients are made."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

_Client = TypeVar("_Client")
_Options = ParamSpec("_Options")


def connect(
    kind: Callable[Concatenate[str, _Options], _Client],
    url: str,
    *arguments: _Options.args,
    **options: _Options.kwargs,
) -> _Client:
    return kind(url, *arguments, **options)
