"""The monitor that gives a node up once it does not answer and the job has stopped moving.

Either alone is not enough: a link can break under a job that is healthy, and a healthy job can stand still.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

from firstfault import units
from firstfault.agent.monitors.api import Live
from firstfault.agent.monitors.stall import Look
from firstfault.diagnose.hang.progress import Tracker
from firstfault.language import tr
from firstfault.rendezvous.peer import Peer

_PAUSE = 0.5
_NOTICE_AFTER = 10.0
_FEWEST_LOOKS = 4  # however slowly they come


class Vigil:
    def __init__(
        self,
        live: Live,
        look: Look,
        awaited: Callable[[], Mapping[int, Peer]],
        name: Callable[[int], str],
        give_up: Callable[[int], None],
    ) -> None:
        self._live, self._look, self._awaited, self._name, self._give_up = live, look, awaited, name, give_up
        self._timeout = live.options.node_timeout
        self._notice_after = min(self._timeout / 2 or _NOTICE_AFTER, _NOTICE_AFTER)
        self._tracker = Tracker()
        self._moved_at = time.monotonic()
        self._still_looks = 0
        self._named: set[int] = set()
        self._ending = False
        self.outlived: set[int] = set()  # nodes that the job has gone on without hearing from

    def start(self) -> None:
        pass

    def tick(self) -> float:
        if self._ending:
            return _NOTICE_AFTER
        awaited = self._awaited()
        silent = {index: peer for index, peer in awaited.items() if peer.quiet and peer.silence > self._notice_after}
        self._speak(silent)
        self.outlived &= silent.keys()
        unreachable = {index: peer.unreachable_for for index, peer in silent.items() if peer.unreachable}
        if not unreachable or not self._timeout:
            self._tracker, self._still_looks = Tracker(), 0
            return _PAUSE
        overdue = {index for index, seconds in unreachable.items() if seconds > self._timeout}
        known = set(self._tracker.states)  # a rank that is seen for the first time has not shown that it moves
        change = self._tracker.update(self._look(False), _PAUSE)
        moved = any(not self._tracker.states[rank].leaving for rank in change.moved & known)
        if moved or not self._still_looks:
            self._moved_at, self._still_looks = time.monotonic(), 0
        self._still_looks += 1
        self.outlived |= overdue if moved else set()
        # A job that has shown that it does without the link gets the patience that any stall gets.
        patience = self._live.options.stall_after if self.outlived else self._timeout / 2
        if self._still_looks > _FEWEST_LOOKS and time.monotonic() - self._moved_at > patience:
            for index in sorted(overdue):
                self._give_up(index)
        return _PAUSE

    def collect(self) -> None:
        self._ending = True

    def finish(self) -> None:
        pass

    def _speak(self, silent: Mapping[int, Peer]) -> None:
        lang = self._live.options.lang
        if fresh := sorted(silent.keys() - self._named):
            peer, who = silent[fresh[0]], self._some(fresh)
            length = units.duration(peer.silence, lang)
            text = tr(lang, f"no word from {who} for {length}", f"已有 {length}没有收到{who} 的消息")
            if not peer.unreachable:
                text += tr(lang, ": its machine answers, but its launcher does not", "：机器有应答，但启动器没有")
            self._live.notify(text)
        if back := sorted((self._named - silent.keys()) & self._awaited().keys()):
            self._live.notify(tr(lang, f"{self._some(back)} answers again", f"{self._some(back)} 已恢复应答"))
        self._named = set(silent)

    def _some(self, indices: list[int]) -> str:
        return self._name(indices[0]) + (f" (+{len(indices) - 1})" if len(indices) > 1 else "")
