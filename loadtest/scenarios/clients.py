"""The one place where a scenario's clients are made."""

import os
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
    """With the keys that the command line would take from the environment."""
    for name in ("key_file", "broker_key_file"):
        options[name] = os.environ.get(f"TAILRACE_{name.upper()}") or None
    return kind(url, *arguments, **options)
