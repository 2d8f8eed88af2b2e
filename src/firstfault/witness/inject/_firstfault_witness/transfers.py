"""Counts torch's sends and receives, which Gloo's Flight Recorder does not list.

Every way to send from Python ends in a method of `ProcessGroup`, so the functions of `torch.distributed` stay as
they are. Tags are not told apart: more receives than sends is a wait, whatever their tags.
"""

from __future__ import annotations

import sys
from time import time

from _firstfault_witness import stacks
from _firstfault_witness.taps import (
    COMPILED_METHODS,
    PerObject,
    disguise,
    hide_frame,
    is_refusal,
    keep_from_compiler,
    when_imported,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_C10D = "torch.distributed.distributed_c10d"
_METHODS = ("send", "recv", "recv_anysource")
_PEER_KEYWORDS = ("dst", "src", "dstRank", "srcRank", "dst_rank", "src_rank")


class _Count:
    __slots__ = ("created", "posted")

    def __init__(self) -> None:
        self.posted = 0
        self.created = 0.0


made = 0  # with any peer, in either framework
_counts = PerObject()  # for each group, by direction and the peer's rank in the group
# An override may call the method that it overrides, and only one of the two may count.
_outermost: dict[tuple[type, str], Callable[..., Any]] = {}


def watch() -> None:
    when_imported(_C10D, _watch_groups)
    keep_from_compiler(_post, peer_of, PerObject.setdefault, _Count.__init__, is_refusal, hide_frame)


def of(handle: Any) -> list[dict[str, Any]]:
    """The fields of `Transfers` for each peer and direction that this process group has been used with."""
    known = _counts.get(handle).copy()
    if not known or getattr(sys.modules.get("torch._dynamo.config"), "enable_p2p_compilation", False):
        return []  # compiled sends do not pass through Python, so our counts would be short
    c10d = sys.modules[_C10D]
    groups = getattr(getattr(c10d, "_world", None), "pg_group_ranks", None) or getattr(c10d, "_pg_group_ranks", {})
    members = {local: int(rank) for rank, local in dict(groups.get(handle, {})).items()}
    return [
        {
            "peer": members.get(peer),
            "sending": sending,
            "posted": count.posted,
            "call": {"sequence": 0, "name": "send" if sending else "recv", "created": count.created},
        }
        for (sending, peer), count in known.items()
        if count.posted and (peer is None or peer in members)
    ]


def _watch_groups(c10d: Any) -> None:
    """A backend that is written in Python overrides the methods, so subclasses are watched too."""
    base: Any = getattr(c10d, "ProcessGroup", None)
    if base is None:
        return

    def derived(cls: Any, **keywords: Any) -> None:
        super(base, cls).__init_subclass__(**keywords)
        _watch_class(cls)

    _watch_class(base)
    base.__init_subclass__ = classmethod(derived)  # type: ignore[arg-type]


def _watch_class(owner: type) -> None:
    for name in _METHODS:
        method: Any = getattr(owner, name, None)
        if type(method).__name__ not in ("function", *COMPILED_METHODS):
            continue
        if method not in _outermost.values():
            method = _counting(name, method)
            setattr(owner, name, method)
        _outermost[owner, name] = method


def _counting(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        # Counted first: NCCL's first send to a peer does not return until the peer has come.
        count = _post(self, name, arguments, keywords) if _outermost.get((type(self), name), method) is method else None
        try:
            return original(self, *arguments, **keywords)
        except BaseException as error:
            if count is not None and is_refusal(error):
                count.posted -= 1
            hide_frame(error)
            raise

    # pybind11 takes this for an override, and would call it for ever if its frame did not bear the method's name.
    disguise(method, original, name)
    keep_from_compiler(method)
    return method


def peer_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> int:
    """The rank in the group that a `send` or `recv` method is given, in torch or Paddle. Called once for each."""
    global made
    made += 1
    if len(arguments) > 1:
        return int(arguments[1])
    return int(keywords[next(filter(_PEER_KEYWORDS.__contains__, keywords))])


def _post(group: Any, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Count | None:
    try:
        key = name == "send", None if name == "recv_anysource" else peer_of(arguments, keywords)
        counts = _counts.setdefault(group)
        count: _Count = counts.get(key) or counts.setdefault(key, _Count())
    except Exception as error:  # torch will say what is wrong with the call
        stacks.reraise_if_theirs(error)
        return None
    count.posted += 1
    count.created = time()
    return count
