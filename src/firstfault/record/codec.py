"""Events as lines of JSON."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import msgspec

import firstfault.events
from firstfault.events.base import Event


def encode(event: Event) -> bytes:
    return json_line(event)


def json_line(data: object) -> bytes:
    try:
        return msgspec.json.encode(data) + b"\n"
    except UnicodeEncodeError:  # a path or an argument that is not UTF-8 holds lone surrogates
        import json

        return json.dumps(msgspec.to_builtins(data), ensure_ascii=False).encode(errors="replace") + b"\n"


def decode(lines: bytes) -> Iterator[Event]:
    """Skips a line that a crash cut short, and kinds of event from a later version."""
    decoder = _decoder()
    for line in lines.split(b"\n"):
        try:
            yield decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            continue


@functools.cache
def _decoder() -> msgspec.json.Decoder[Any]:
    import pkgutil  # not at the top, since a launcher only encodes

    kinds = {
        kind
        for module in pkgutil.iter_modules(firstfault.events.__path__, "firstfault.events.")
        for kind in vars(import_module(module.name)).values()
        if isinstance(kind, type) and issubclass(kind, Event) and kind is not Event
    }
    return msgspec.json.Decoder(functools.reduce(operator.or_, kinds))
