"""The last exception that the script printed and outlived, in case it exits because of it a little later."""

from __future__ import annotations

from io import FileIO
from time import monotonic

from _firstfault_witness import exceptions, stacks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_RECENT = 30.0  # seconds from the printing to the exit
_NEAR_LINES = 25
_NEAR_CALLS = 2
_ONE_PRINTING = 0.2  # seconds between its writes
_HABIT = 4  # a handler that has printed so many exceptions is one that the script means to outlive


class _Printed:
    def __init__(self, error: BaseException, catcher: FrameType, formatted: bool, count: int) -> None:
        self.key = exceptions.key(error)
        self.stack = [(frame.f_code, line) for frame, line in stacks.of_frame(catcher)]
        self.site = _site(error)
        self.formatted = formatted
        self.count = count
        self.fields = exceptions.describe(error, printed=formatted) if count < _HABIT else None
        self.seen = monotonic()


_last: _Printed | None = None


def forget() -> None:
    global _last
    _last = None


def remember(error: BaseException, catcher: FrameType, formatted: bool) -> None:
    global _last
    last, count = _last, 1
    if last is not None and last.site == _site(error):
        # The next exception from the same place often has the same address too.
        again = formatted and last.formatted and error.__context__ is None
        same = last.key == exceptions.key(error) and monotonic() - last.seen < _ONE_PRINTING and not again
        if same and (last.formatted or not formatted):
            last.seen = monotonic()
            return
        count = last.count + (not same)
    _last = _Printed(error, catcher, formatted, count)


def was_formatted(error: BaseException) -> bool:
    return _last is not None and _last.formatted and _last.key == exceptions.key(error)


def explains_exit(leaving: list[tuple[Any, int, bool]]) -> dict[str, Any] | None:
    """Its fields, if the script went from that handler more or less straight to this exit.

    `leaving` is from `trace`, and empty if the place of the exit is not known.
    """
    last = _last
    if last is None or monotonic() - last.seen > _RECENT:
        return None
    if not leaving:
        return last.fields if sum(code.co_name != "<module>" for code, _ in last.stack) <= _NEAR_CALLS + 1 else None
    shared = 0
    while shared < min(len(leaving), len(last.stack)) - 1 and leaving[shared][:2] == last.stack[shared]:
        shared += 1
    (code, line, looping), (caught_code, caught_line) = leaving[shared], last.stack[shared]
    near = code is caught_code and 0 <= line - caught_line <= _NEAR_LINES and not looping
    return last.fields if near and max(len(leaving), len(last.stack)) - shared - 1 <= _NEAR_CALLS else None


def trace(places: stacks.Places) -> list[tuple[Any, int, bool]]:
    """A stack as code, line, and whether that line is in a loop, where other rounds may have come between."""
    return [(frame.f_code, line, _last is not None and _in_loop(frame, line)) for frame, line in places]


def _site(error: BaseException) -> object:
    entry = error.__traceback__
    return entry and (entry.tb_frame.f_code, entry.tb_lasti)


def _in_loop(frame: FrameType, line: int) -> bool:
    """By indentation, because each version of Python lays out the jumps of loops and handlers differently."""
    try:
        with FileIO(frame.f_code.co_filename) as source:
            lines = source.read().splitlines()[frame.f_code.co_firstlineno - 1 : line]
    except OSError as error:
        stacks.reraise_if_theirs(error)
        return False
    depth = None
    for text in reversed(lines):
        statement = text.lstrip()
        indent = len(text) - len(statement)
        if statement and not statement.startswith((b"#", b")")) and (depth is None or indent < depth):
            if statement.startswith((b"for ", b"while ", b"async for ")):
                return True
            depth = indent
    return False
