"""What all events share."""

from __future__ import annotations

from msgspec import Struct


class Data(Struct, frozen=True, omit_defaults=True):
    """A part of an event."""


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type", tag=str.lower):
    """Something that happened. A field is None where the input does not say.

    Events are stored in run folders under their tags, by default the lower-cased class names. A tag is permanent,
    and each new field needs a default.
    """

    rank: int | None = None  # global
    host: str | None = None
    pid: int | None = None
    time: float | None = None  # seconds since the epoch
    attempt: int = 0  # set in a run folder; in a log, `Started` events divide the attempts
    source: str = ""  # the file, or the sensor, that it came from
    line: int | None = None  # in that file, from 1


class Frame(Data, frozen=True):
    file: str
    line: int
    function: str


class Quote(Data, frozen=True):
    """One line of a log as it was found, less colour codes and wrapping."""

    line: int
    text: str
