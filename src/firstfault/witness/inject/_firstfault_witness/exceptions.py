"""An exception as plain data. Nothing keeps the exception itself: its frames may hold a GPU's whole memory."""

from __future__ import annotations

from time import time

from _firstfault_witness import facts, stacks
from _firstfault_witness.text import both_ends, head

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MESSAGE_LIMIT = 12_000
_CHAIN_LIMIT = 6
_STAMP_LIMIT = 16
_STAMP_LIFE = 30.0  # seconds; after that, an exception that looks the same is taken for a new one
_PLAIN = (str, bytes, int, float, bool, type(None))
_NATIVE = type(BaseException.__str__)

_stamps: dict[object, tuple[float, float]] = {}  # when each recent exception was first and last seen


def key(error: BaseException) -> object:
    """Tells exceptions apart without holding them. An address alone is soon used again."""
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    return id(error), type(error).__name__, entry and (id(entry.tb_frame.f_code), entry.tb_lasti)


def stamp(error: BaseException) -> float:
    """When it was first seen, which is as near as we can get to when it was raised."""
    now, identity = time(), key(error)
    first, last = _stamps.pop(identity, (now, now))
    if now - last > _STAMP_LIFE:
        first = now
    _stamps[identity] = first, now
    for old in list(_stamps)[:-_STAMP_LIMIT]:
        _stamps.pop(old, None)
    return first


def forget_stamps() -> None:
    _stamps.clear()


def behind_exit(error: BaseException | None) -> BaseException | None:
    """The exception itself, or for a SystemExit, the one that was being handled when it was raised."""
    for _ in range(_CHAIN_LIMIT):
        if not isinstance(error, SystemExit):
            return None if isinstance(error, GeneratorExit) else error
        error = error.__cause__ or error.__context__
    return None


def describe(error: BaseException, *, printed: bool) -> dict[str, Any]:
    """The fields of a `Raised` event. A `__str__` written in Python is run only if Python runs it too (`printed`)."""
    chain = _chain(error)
    described, known = [], {}
    for member, link in chain:
        places = stacks.of_traceback(member.__traceback__)
        limit = _MESSAGE_LIMIT if member is error else _MESSAGE_LIMIT // 3
        message = both_ends(_message(member, printed), limit)
        frames = stacks.describe(places, 100 if member is error else 40) + _syntax_frame(member)
        described.append({"kind": _kind(member), "message": message, "frames": frames, "link": link})
        known.update(facts.read([frame for frame, _ in places], message))
    return {"error": described[0], "chain": described[:0:-1], "facts": known, "time": stamp(error)}


def _chain(error: BaseException) -> list[tuple[BaseException, str | None]]:
    """Latest first. Of a very long chain, the latest few and the earliest."""
    chain: list[tuple[BaseException, str | None]] = [(error, None)]
    seen = {id(error)}
    while True:
        earlier, link = _earlier(chain[-1][0])
        if earlier is None or id(earlier) in seen:
            return chain
        seen.add(id(earlier))
        chain[_CHAIN_LIMIT - 1 :] = [(earlier, link)]


def _earlier(error: BaseException) -> tuple[BaseException | None, str]:
    if any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
        return error.exceptions[0], "cause"  # type: ignore[attr-defined]
    if error.__cause__ is not None or error.__suppress_context__:
        return error.__cause__, "cause"
    return error.__context__, "context"


def _kind(error: BaseException) -> str:
    kind = type(error)
    prefix = "" if kind.__module__ in ("builtins", "__main__", "__mp_main__") else f"{kind.__module__}."
    return head(prefix + kind.__qualname__, 200)


def _message(error: BaseException, printed: bool) -> str:
    try:
        native = isinstance(type(error).__str__, _NATIVE)
        if any(_holds_tensor(argument) for argument in error.args):
            text = _arguments(error)
        elif printed or (native and all(type(argument) in _PLAIN for argument in error.args)):
            text = str(error)
        else:
            text = _arguments(error)
        notes = vars(error).get("__notes__", ())
        return "\n".join([text, *(note for note in notes if isinstance(note, str))])
    except (Exception, SystemExit) as failure:
        stacks.reraise_if_theirs(failure)
        return "<exception str() failed>"


def _holds_tensor(value: object) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else (value,)
    return any(hasattr(type(item), "__array__") and hasattr(type(item), "__dlpack__") for item in items)


def _arguments(error: BaseException) -> str:
    return ", ".join(str(item) if type(item) in _PLAIN else f"<{type(item).__name__}>" for item in error.args[:10])


def _syntax_frame(error: BaseException) -> list[dict[str, Any]]:
    """With no function, as Python prints it: that code never ran."""
    if isinstance(error, SyntaxError) and isinstance(error.filename, str) and type(error.lineno) is int:
        return [stacks.place(error.filename, error.lineno, "")]
    return []
