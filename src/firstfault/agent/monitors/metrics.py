"""Keeps --metrics-file up to date, from before the first attempt until the job has its verdict.

It has a thread of its own, so a slow disk holds nothing up. Launchers that were given one path on a shared disk
leave it to the one with the lowest rank, which they know from the file's first line.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import threading
import time
from pathlib import Path

import msgspec

from firstfault import log
from firstfault.agent.monitors.poller import CpuThrottle
from firstfault.agent.notices import Notices
from firstfault.events.job import RankStarted
from firstfault.record.recorder import Recorder
from firstfault.report import metrics
from firstfault.verdict import Verdict

_INTERVAL = 2.0
_CLOSE_TIMEOUT = 5.0
_SILENT_AFTER = 60.0
_MARK = b"# firstfault "


class _Writer(msgspec.Struct, frozen=True):
    launcher: str
    job: str
    order: tuple[int, float]  # its first rank, and when it started
    time: float
    final: bool


class MetricsFile:
    def __init__(self, path: str, recorder: Recorder, notices: Notices) -> None:
        self._path, self._recorder, self._notices = Path(path), recorder, notices
        self._outcome: metrics.Outcome | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="metrics", daemon=True)
        self._thread.start()

    def close(self, *, failed: bool, verdict: Verdict | None = None) -> None:
        self._outcome = metrics.Outcome(failed, verdict)
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT)

    def _keep_up(self) -> None:
        throttle = CpuThrottle(0.005, most=_SILENT_AFTER / 3)
        while not self._closing.is_set():
            if throttle.due:
                throttle.spend(lambda: self._update(None))
            self._closing.wait(_INTERVAL)
        self._update(self._outcome)

    def _update(self, outcome: metrics.Outcome | None) -> None:
        with self._notices.harmless("metrics"):
            try:
                self._write(outcome)
            except OSError as error:
                self._notices.cannot_write(self._path, error)

    def _write(self, outcome: metrics.Outcome | None) -> None:
        recorder, now = self._recorder, time.time()
        events, header = recorder.history(), recorder.header
        attempt = max((event.attempt for event in events), default=0)
        ranks = (event.rank or 0 for event in events if isinstance(event, RankStarted) and event.attempt == attempt)
        me = _Writer(recorder.name, header.job, (min(ranks, default=sys.maxsize), header.started), now, bool(outcome))
        if (other := self._last_writer()) and _goes_first(other, me, failed=bool(outcome and outcome.failed)):
            return
        sample = None if outcome else next(reversed(recorder.samples(attempt)), None)
        labels = {"run": header.job or header.run, "launcher": recorder.name}
        text = metrics.render(events, sample, outcome, labels, now)
        self._replace(_MARK + msgspec.json.encode(me) + b"\n" + text.encode())

    def _last_writer(self) -> _Writer | None:
        with contextlib.suppress(FileNotFoundError, PermissionError, msgspec.DecodeError, UnicodeDecodeError):
            if not stat.S_ISREG(self._path.stat().st_mode):
                raise OSError(0, "it is not a regular file")
            with self._path.open("rb") as file:
                return msgspec.json.decode(file.readline(4096).removeprefix(_MARK), type=_Writer)
        return None

    def _replace(self, content: bytes) -> None:
        """node_exporter reads every name that ends in .prom, and runs as another user."""
        draft = self._path.with_name(f".firstfault-{self._recorder.name}.tmp")
        try:
            with draft.open("xb") as file:
                with log.suppress(OSError):  # some file systems have no modes
                    os.fchmod(file.fileno(), 0o644)
                file.write(content)
            draft.replace(self._path)
        except OSError:
            draft.unlink(missing_ok=True)
            raise


def _goes_first(other: _Writer, me: _Writer, *, failed: bool) -> bool:
    """Whether the file is the other's. A node that was lost cannot say that the job failed, so any node may."""
    started = me.order[1]
    if other.launcher == me.launcher or other.order > me.order or other.time < started:
        return False
    if other.final:
        return bool(me.job) and other.job == me.job
    return not failed and me.time - other.time < _SILENT_AFTER
