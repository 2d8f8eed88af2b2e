"""Masks credentials. Call this before a text is shortened, stored as an event or sent to another node.

A credential is known by its shape or its place (`shapes`), by the name that it is given to (`assignments`), or
because the job was started with it (`job`). Masking keeps every line break, so line numbers stay true, and takes
linear time.

The rules are our own. The maintained sets are scanners for source trees, and importing one would about double the time
that the launcher takes to start its workers; docs/reports.md has the figures. For the same reason this module imports
the rules only when there is a text to mask.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, get_args, get_origin

from msgspec import Struct, structs

if TYPE_CHECKING:
    from firstfault.redact.masker import Masker

T = TypeVar("T")

_jobs: list[tuple[dict[str, str], tuple[str, ...]]] = []


def remember(environ: Mapping[str, str], argv: Sequence[str]) -> None:
    """From now on, mask the values of these secret-looking variables and arguments wherever they appear."""
    if (job := (dict(environ), tuple(argv))) not in _jobs:
        _jobs.append(job)


def text(text: str, *, before: str = "") -> str:
    """`before` is what preceded a text that was cut from a longer one, so that the cut hides no credential."""
    return _masker(len(_jobs)).text(text, before)


def command(argv: Sequence[str]) -> tuple[str, ...]:
    """As many words as were given. A word that is a credential is masked whole, whatever it holds."""
    return _masker(len(_jobs)).command(argv)


def data(value: T) -> T:
    """Any nest of structs, tuples, lists and dicts, with each text masked. A key counts as its value's name."""
    return cast(T, _masked(value, ""))


@functools.lru_cache(maxsize=1)
def _masker(job_count: int) -> Masker:
    from firstfault.redact.masker import Masker

    return Masker(_jobs[:job_count])


def _masked(value: Any, name: object) -> Any:
    if isinstance(value, str):
        return _masker(len(_jobs)).named(name, value) if name and isinstance(name, str) else text(value)
    if isinstance(value, tuple | list):
        if name == "command" and all(isinstance(word, str) for word in value):
            return type(value)(command(value))
        items = [_masked(item, "") for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return {key: _masked(item, key) for key, item in value.items()}
    if isinstance(value, Struct):
        changed = {}
        for field in value.__struct_fields__:
            old = getattr(value, field)
            # Events are matched by their host. It is also the only text of those that are recorded as workers start.
            if old and field != "host" and not isinstance(old, int | float):
                # Only `command` is told by its name: a field such as `key` is ours, not the user's.
                new = _masked(old, field if field == "command" else "")
                if new != old and field not in _literal_fields(type(value)):
                    changed[field] = new
        return structs.replace(value, **changed) if changed else value
    return value


@functools.cache
def _literal_fields(kind: type[Struct]) -> frozenset[str]:
    """These hold our own words. If a password happened to be one of them, its mask would make the event unreadable."""
    return frozenset(
        field.name
        for field in structs.fields(kind)
        if any(get_origin(option) is Literal for option in (field.type, *get_args(field.type)))
    )
