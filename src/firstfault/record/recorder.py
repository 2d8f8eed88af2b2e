"""Writes one launcher's part of a run folder, on a thread of its own so that a slow disk holds nothing up.

Credentials are masked here, since whoever reads the folder later does not know the job's variables.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import msgspec

from firstfault import log, redact
from firstfault.events.base import Event
from firstfault.events.checkpoints import CheckpointEvent
from firstfault.events.job import Launched, Output, Stopping
from firstfault.events.machine import Sample
from firstfault.events.training import Steps
from firstfault.record import codec, layout, lock
from firstfault.record.checkpoints import CheckpointLog
from firstfault.record.files import MirroredFile, thin
from firstfault.record.steps import StepLog
from firstfault.record.tail import OutputTail

RECENT_SAMPLES = 300
OLDER_SAMPLES = 400
MOST_SAMPLES = 900
EVENTS_OF_A_KIND = 100  # for each rank and attempt, and as many again once the attempt is stopping
EARLIER_OUTPUT = 16 << 10  # kept of each rank in attempts before the last
_PERIOD = 1.0
_CLOSE_TIMEOUT = 5.0
_MASKING_SHARE = 0.02  # of the time. Masking holds the GIL, which the relay needs most when output floods in
_LONGEST_LAG = 5.0  # of the output on disk, in such a flood


class Recorder:
    """Never raises and never blocks. `trouble` hears of the first failure to write."""

    def __init__(self, run_dir: str | None, trouble: Callable[[Path, OSError], None]) -> None:
        redact.remember(os.environ, sys.argv)
        self.header = layout.new_header(chosen=bool(run_dir))
        self._trouble = trouble
        self._events: list[Event] = []
        self._samples: list[Sample] = []
        self._steps = StepLog()
        self._checkpoints = CheckpointLog()
        self._counts: Counter[tuple[object, ...]] = Counter()
        self._files = {name: MirroredFile(name) for name in (layout.JOURNAL, layout.SAMPLES)}
        self._tails: dict[tuple[int, int | None], OutputTail] = {}
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._closing = False
        self._command: tuple[str, ...] | None = None
        self._complained = False
        self._held: int | None = None
        self.name = f"{self.header.host}-{os.urandom(3).hex()}"
        self._wanted = [Path(run_dir)] if run_dir else []
        self._places = [*self._wanted, *(home / self.header.run for home in layout.homes())]
        self.part = self._create()
        self._thread = threading.Thread(target=self._mirror_forever, name="recorder", daemon=True)
        self._thread.start()

    def add(self, event: Event) -> None:
        if isinstance(event, Steps):  # numbers only, so there is nothing to mask
            with self._lock:
                self._steps.add(event)
                self._files[layout.STEPS] = self._steps.file
            return
        if isinstance(event, Launched):
            self._learn(event.command)
        event = redact.data(event)
        with self._lock:
            if isinstance(event, Sample):
                self._add_sample(event)
                return
            if isinstance(event, CheckpointEvent):
                self._checkpoints.add(event)
                self._files[layout.CHECKPOINTS] = self._checkpoints.file
                return
            if isinstance(event, Stopping):
                self._counts.clear()
            kind = (type(event), event.attempt, event.host, event.rank, getattr(event, "fate", None))
            self._counts[kind] += 1
            if self._counts[kind] > EVENTS_OF_A_KIND:
                return
            self._events.append(event)
            self._files[layout.JOURNAL].append(codec.encode(event))
        self._wake.set()

    def tail(self, attempt: int, rank: int | None) -> OutputTail:
        """Where the output of a rank is kept."""
        with self._lock:
            if (attempt, rank) not in self._tails:
                for (earlier, _), tail in self._tails.items():
                    if earlier < attempt:
                        tail.keep_last(EARLIER_OUTPUT)
                tail = self._tails[attempt, rank] = OutputTail(layout.output_name(attempt, rank))
                self._files[tail.name] = tail.file
            return self._tails[attempt, rank]

    def publish(self, name: str, content: bytes) -> None:
        """JSON is masked here. Other nodes' events were masked by their own recorders."""
        if name.endswith(".json") and name != layout.HEADER:
            content = _masked_json(content)
        with self._lock:
            self._files.setdefault(name, MirroredFile(name)).replace(content)

    def join_job(self, job: str, task: str) -> None:
        """Parts that name one job are read together, whatever their clocks say."""
        if not self.header.job:
            self.header = msgspec.structs.replace(self.header, job=job, task=task)
            self.publish(layout.HEADER, msgspec.json.encode(self.header))

    def samples(self, attempt: int) -> list[Sample]:
        with self._lock:
            return [sample for sample in self._samples if sample.attempt == attempt]

    def clocks(self, attempt: int) -> dict[int, Steps]:
        with self._lock:
            clocks = self._steps.clocks()
        return {clock.rank: clock for clock in clocks if clock.attempt == attempt and clock.rank is not None}

    def history(self) -> list[Event]:
        """Of all attempts, without samples and output, which are most of the bytes."""
        with self._lock:
            return [*self._events, *self._steps.clocks(), *self._checkpoints.events]

    def events(self, since: int = 0) -> list[Event]:
        """What `reading.load` would give for this part, from that attempt on."""
        with self._lock:
            events, tails = [*self._events, *self._samples, *self._steps.clocks()], list(self._tails.items())
            events += self._checkpoints.events
        outputs = [
            Output(text=text, source=tail.name, attempt=attempt, rank=rank, host=self.header.host)
            for (attempt, rank), tail in tails
            if attempt >= since and (text := tail.content().decode(errors="replace"))
        ]
        return [event for event in (*events, *outputs) if event.attempt >= since]

    def close(self) -> Path | None:
        """The run folder that holds the whole record, which is a new one if the first could not take it."""
        self._closing = True
        self._wake.set()
        self._thread.join(_CLOSE_TIMEOUT)
        return self.part.parent if self.part and not self._thread.is_alive() else None

    def discard_if_empty(self) -> None:
        """A job that never started should not become the latest run."""
        if not self._events and self.close() and self.part:
            _remove(self.part)
            self.part = None

    def _learn(self, command: tuple[str, ...]) -> None:
        """Under `spawn`, the caller's arguments arrive only after its ranks have begun to write."""
        if command == self._command:
            return
        self._command = command
        redact.remember(os.environ, command)
        with self._lock:
            for tail in self._tails.values():
                tail.mask_again()
            if (masked := redact.data(self._events)) != self._events:
                self._events = masked
                self._files[layout.JOURNAL].replace(b"".join(map(codec.encode, masked)))

    def _add_sample(self, sample: Sample) -> None:
        self._samples.append(sample)
        if len(self._samples) <= MOST_SAMPLES:
            self._files[layout.SAMPLES].append(codec.encode(sample))
            return
        self._samples = thin(self._samples, lambda kept: kept.time or 0.0, RECENT_SAMPLES, OLDER_SAMPLES)
        self._files[layout.SAMPLES].replace(b"".join(map(codec.encode, self._samples)))

    def _create(self) -> Path | None:
        for run in self._places:
            try:
                return self._write_in(run, self.header, [])
            except OSError as error:
                if run in self._wanted:  # a read-only working directory is ordinary, and not worth a warning
                    self._complain(run, error)
                failure = error
        self._complain(Path(layout.DEFAULT_HOME), failure)
        return None

    def _write_in(self, run: Path, header: layout.Header, files: list[MirroredFile]) -> Path:
        """The header comes last, so that no reader takes a half-written copy for a part."""
        if run not in self._wanted:
            _make_home(run.parent)
        run.mkdir(0o700, parents=True, exist_ok=True)
        part = run.absolute() / self.name
        is_new = not part.exists()
        try:
            part.mkdir(0o700, exist_ok=True)
            (part / layout.OUTPUT).mkdir(0o700, exist_ok=True)
            self._release()
            self._held = lock.hold(part / layout.LOCK)
            last = MirroredFile(layout.HEADER)
            last.replace(msgspec.json.encode(header))
            for file in (*(file for file in files if file.name != layout.HEADER), last):
                file.mirror(part, afresh=True)
        except OSError:
            if is_new:
                _remove(part)
            raise
        return part

    def _mirror_forever(self) -> None:
        due, woken = 0.0, False
        while not self._closing:
            if woken or time.monotonic() >= due:  # whoever reads an event on disk finds the output that came before it
                due = time.monotonic() + min(self._mask_output() / _MASKING_SHARE, _LONGEST_LAG)
            self._mirror()
            woken = self._wake.wait(_PERIOD)
            self._wake.clear()
        self._mask_output()
        if not (self._mirror() and self._is_intact()):
            self.part = self._write_again()
        self._release()

    def _mask_output(self) -> float:
        """The CPU seconds that it took."""
        began = time.thread_time()
        with self._lock:
            tails = list(self._tails.values())
        for tail in tails:
            tail.update_file()
        return time.thread_time() - began

    def _mirror(self) -> bool:
        if self.part is None:
            return False
        failure = None
        for file in self._all_files():  # each is tried, since a small one may fit where a large one did not
            try:
                file.mirror(self.part)
            except OSError as error:
                failure = error
        if failure:
            self._complain(self.part.parent, failure)
        return not failure

    def _is_intact(self) -> bool:
        names = (layout.HEADER, layout.LOCK, *(file.name for file in self._all_files()))
        return all(self.part and os.path.exists(self.part / name) for name in names)

    def _write_again(self) -> Path | None:
        """In the first place that takes all of it, which for a folder that was removed is where it was."""
        header = msgspec.structs.replace(self.header, copy=True)
        for run in self._places:
            with log.suppress(OSError):
                return self._write_in(run, header, self._all_files())
        return None

    def _all_files(self) -> list[MirroredFile]:
        with self._lock:
            return list(self._files.values())

    def _release(self) -> None:
        if self._held is not None:
            with log.suppress(OSError):
                os.close(self._held)
            self._held = None

    def _complain(self, path: Path, error: OSError) -> None:
        if not self._complained:
            self._complained = True
            self._trouble(path, error)


def _masked_json(content: bytes) -> bytes:
    try:
        found = msgspec.json.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return redact.text(content.decode(errors="replace")).encode()
    masked = redact.data(found)
    return content if masked == found else msgspec.json.encode(masked)


def _make_home(home: Path) -> None:
    home.mkdir(0o700, parents=True, exist_ok=True)
    if home.is_absolute() and home.lstat().st_uid != os.getuid():  # anyone can make a name under /tmp
        raise PermissionError(f"{home} belongs to another user")
    if not (ignore := home / ".gitignore").exists() or not ignore.stat().st_size:  # a full disk left it empty
        ignore.write_text("*\n")


def _remove(part: Path) -> None:
    import shutil

    shutil.rmtree(part, ignore_errors=True)
    with log.suppress(OSError):
        part.parent.rmdir()
