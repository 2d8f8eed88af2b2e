"""The rows of one source, as events."""

from __future__ import annotations

import re
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from firstfault.events.base import Event, Quote
from firstfault.events.failure import Exited, Raised
from firstfault.events.logged import Extent, Finished, Message, Progress, Prose, Setting, Started
from firstfault.logs import clock, prefixes, severity, watchdog
from firstfault.logs.arrivals import Arrivals
from firstfault.logs.attempts import Attempts, is_ending, is_greeting, with_silent_restarts
from firstfault.logs.crashes import Crashes
from firstfault.logs.echo import Echo
from firstfault.logs.identity import Reading, Roster, Seen
from firstfault.logs.kept import Kept
from firstfault.logs.launchers import Launchers, sacct_row
from firstfault.logs.losses import Losses
from firstfault.logs.own_words import OwnWords
from firstfault.logs.paste import PROSE, STAND_INS
from firstfault.logs.prefixes import NOBODY, Line, Writer, first_time
from firstfault.logs.progress import Counters, counter_in, steps_among
from firstfault.logs.python_lines import ADVICE, exception_in
from firstfault.logs.reruns import rerun_rows
from firstfault.logs.rows import Rows, clipped
from firstfault.logs.sources import Source
from firstfault.logs.summary import Summary
from firstfault.logs.tracebacks import Tracebacks
from firstfault.logs.vocabulary import (
    ARRIVAL,
    BOUNDARY,
    CRASH,
    FATAL,
    LAUNCHER,
    LOSS,
    OWN,
    TRACEBACK,
    TRIGGER,
    WATCHDOG,
    Vocabulary,
)
from firstfault.patterns import lazy

_RERUN = 2 * OWN  # one more role of a row, beside the vocabulary's
_FOLLOWING = 4  # lines kept after a message
_STAMPED_ROWS = 20  # among which a time stamp tells when a run began
_SILENCE = 400  # rows of other writers, after which a writer's report is taken to be over
_MOST_WRITERS = 4096
_BEGINNINGS = Started | Prose
_BEGINNINGS_AND_EXITS = _BEGINNINGS | Exited

_DYING = lazy(r"terminate called |what\(\): |Fatal Python error: ")
# Dumps of the environment, commands and pasted code name errors and endings without reporting them.
_NOT_EVIDENCE = lazy(
    r"env \{'|\++ |export \w+=|echo |frame #\d|Namespace\(|Extension modules: |# |assert \S|print\("
    r"|(?:if|elif|while|for|with|def|class|except) .*:$|(?:logger|logging)\.\w+\(|from [\w.]+ import |import [\w.]+$"
)
_GROUP_RANK = lazy(r"\[(?:PG (?:ID )?0 (?:PG GUID \S+ )?)?Rank (\d{1,6})\]|RankID:(\d{1,6})\)")
_KILLED_PID = lazy(r"Kill(?:ed)? process (\d{1,9}) \(")


class _Reports(Struct):
    """What one writer is in the middle of."""

    tracebacks: Tracebacks
    crashes: Crashes
    summary: Summary
    position: int = 0  # of its last line

    @property
    def busy(self) -> bool:
        return self.tracebacks.busy or self.crashes.busy or self.summary.busy

    def close(self) -> None:
        self.tracebacks.close()
        self.crashes.close()
        self.summary.close()


class Parser:
    def __init__(self, source: Source, vocabulary: Vocabulary, most_events: int, attempt: int = 0) -> None:
        self._source = source
        self._vocabulary = vocabulary
        self._attempt = attempt
        self._kept = Kept(most_events)
        self._rosters: list[Roster] = []  # one for each excerpt of a post
        self._begin_excerpt()
        self._losses = Losses(self._emit)
        self._arrivals = Arrivals()
        self._own_words = OwnWords()
        self._told: dict[int, Event] = {}  # by them, in the rows being read
        self._starts: list[int] = []  # the positions at which runs began, in the rows being read
        self._attempts = Attempts(one_process=source.appended)
        self._busy: dict[Writer, _Reports] = {}
        self._spare = self._new_reports()
        self._tags: set[str] = set()
        self._position = 0  # of the first of the rows being read
        self._last_line = self._start_line = 0
        self._began: float | None = None  # the first and the last time stamp of the current run
        self._last_time: float | None = None
        self._at_gap = False

    def _begin_excerpt(self) -> None:
        roster = Roster()
        self._rosters.append(roster)
        self._launchers = Launchers(self._emit, roster)
        self._echo = Echo(roster)
        self._counters = Counters()

    def feed(self, rows: Rows, *, joined: bool, last: bool) -> None:
        if not joined:
            self._skip()
        roles, literals, tags = self._vocabulary.survey(rows.texts)
        self._tags |= tags
        self._told = self._own_words.take(rows.texts) if "firstfault" in self._tags else {}
        if "firstfault" in self._tags:
            roles = {index: role for index, role in roles.items() if rows.texts[index]} | dict.fromkeys(self._told, OWN)
        for index, text in enumerate(rows.texts):
            if len(text) > 1000:
                rows.texts[index] = clipped(text, literals.get(index, ()))
        roles.update((index, roles.get(index, 0) | FATAL) for index in severity.glog_fatal_rows(rows.texts))
        if last:
            roles.update((index, roles.get(index, 0) | TRIGGER) for index in severity.last_errors(rows.texts))
        if last and not self._position:
            roles.update((index, roles.get(index, 0) | _RERUN) for index in rerun_rows(rows.texts, self._tags))
        losses = sorted(index for index, role in roles.items() if role & LOSS)
        roles = {index: role for index, role in roles.items() if role != LOSS}
        index = 0
        for marked in [*sorted(roles), len(rows.texts)]:
            while index < marked and self._busy:
                self._read(rows, index, 0)
                index += 1
            if index < marked:
                self._read_counters(rows, index, marked)
            if marked < len(rows.texts):
                self._read(rows, marked, roles[marked])
            index = marked + 1
        self._read_times(rows)
        self._read_losses(rows, losses)
        self._position += len(rows.texts)
        self._last_line = rows.numbers[-1]

    def finish(self) -> list[Reading]:
        """One reading, or one for each excerpt of a post."""
        self._close_reports()
        self._losses.end_run()
        excerpts: list[list[Seen]] = [[]]
        for seen in self._kept.seen():
            if isinstance(seen.event, Prose):
                excerpts.append([])
            excerpts[-1].append(seen)
        rosters = self._rosters[-len(excerpts) :]  # if any `Prose` was thinned out, it was an early one
        excerpts = [list(with_silent_restarts(*pair)) for pair in zip(excerpts, rosters, strict=True)]
        before: list[Event] = [Setting(tags=tuple(sorted(self._tags)))] if self._tags else []
        after: list[Event] = [Started(restart=True, line=self._last_line)] if self._source.superseded else []
        after.append(self._extent([seen.event for seen in excerpts[-1]]))
        excerpts[0][:0] = map(self._of_source, before)
        excerpts[-1] += map(self._of_source, after)
        return [
            Reading(self._source, seen, roster, frozenset(self._tags), excerpt=len(excerpts) > 1)
            for seen, roster in zip(excerpts, rosters, strict=True)
        ]

    def _extent(self, events: list[Event]) -> Extent:
        start = max((index for index, event in enumerate(events) if isinstance(event, Started)), default=None)
        times = [event.time for event in events[start:] if event.time]
        began = self._began
        # A silent restart is found only now, so the rows' first time stamp is an earlier attempt's.
        if began is None or (start is not None and events[start].line != self._start_line):
            began = times[0] if times else None
        return Extent(line=self._last_line, began=began, time=self._last_time or (times[-1] if times else None))

    def _read_times(self, rows: Rows) -> None:
        texts = rows.texts
        if self._starts:
            texts = texts[max(0, self._starts[-1] - self._position) :]
            self._began = self._last_time = None
        if (last := first_time(reversed(texts))) is not None:
            self._began, self._last_time = self._began or first_time(texts) or last, last

    def _read_losses(self, rows: Rows, marked: list[int]) -> None:
        begin = 0
        for start in self._starts:
            end = max(begin, start - self._position)
            self._losses.feed(rows, range(begin, end), marked, self._position)
            self._losses.end_run()
            begin = end
        self._starts.clear()
        self._losses.feed(rows, range(begin, len(rows.texts)), marked, self._position)

    def _of_source(self, event: Event) -> Seen:
        return Seen(replace(event, source=self._source.name, attempt=self._attempt), NOBODY)

    def _line(self, rows: Rows, index: int) -> Line:
        line = prefixes.parse(rows.numbers[index], rows.texts[index])
        line.position = self._position + index
        return line

    def _read(self, rows: Rows, index: int, role: int) -> None:
        line = self._line(rows, index)
        if index in self._told:
            self._emit(self._told[index], line)
            return
        if line.text in STAND_INS:  # what follows may as well be another node's log as a later run's
            self._close_reports()
            self._attempts.forget()
            if line.text == PROSE:
                self._begin_excerpt()
                self._emit(Prose(), line)
            return
        if role & (BOUNDARY | _RERUN):
            self._read_boundary(rows, index, line, role)
        if role & ARRIVAL and (arrived := self._arrivals.first_in(line)):
            self._emit(arrived, line)
        if role & WATCHDOG:
            for event, its_line in watchdog.read(rows, index, line):
                self._emit(event, its_line)
        launcher = bool(role & LAUNCHER) and self._read_launcher(line)
        ending = bool(role & BOUNDARY) and is_ending(line) and not _NOT_EVIDENCE.match(line.body.strip())
        # A launcher's own exception may hold its report.
        foreign = (ending and not line.body.startswith("    ")) or (launcher and not exception_in(line.body.strip()))
        if not self._in_report(line, role, foreign):
            if (
                role & TRIGGER
                or (role & FATAL and severity.is_fatal(line))
                or (role & CRASH and _DYING.match(line.body.lstrip()))
            ):
                self._read_message(rows, index, line)
            if ending:
                self._emit(Finished(text=line.text.rstrip()), line)
            elif not launcher:
                self._read_counter(line)
        if line.position % 128 == 0:
            self._close_reports(before=line.position - _SILENCE - 8 * len(self._busy))

    def _read_boundary(self, rows: Rows, index: int, line: Line, role: int) -> None:
        attempts = self._attempts
        is_banner = attempts.is_banner(line)
        if role & _RERUN:
            self._close_reports()
        elif is_banner or is_greeting(line) or attempts.is_trainer_again(line):
            self._close_reports(before=line.position if line.writer is NOBODY else 0, writer=line.writer)
        started = attempts.start_at(line) if is_banner else None
        if not started and (
            (not is_banner and is_greeting(line) and attempts.is_successor(line))
            or (attempts.has_ended() and (role & _RERUN or attempts.is_trainer_again(line)))
        ):
            started = Started(text=line.text.rstrip())
        if started:
            self._close_reports()
            # The first sign of a new process may be a warning with no time of its own.
            self._emit(replace(started, time=first_time(rows.texts[index : index + _STAMPED_ROWS])), line)
        attempts.note_banner(line)

    def _read_launcher(self, line: Line) -> bool:
        if self._echo.changes_at(line):
            self._close_reports()
            self._echo.change(line)
        if (row := sacct_row(line.body)) and row["state"] == "COMPLETED" and not row["step"]:
            self._emit(Finished(text=line.text.rstrip()), line)
        return self._launchers.feed(line)

    def _in_report(self, line: Line, role: int, foreign: bool) -> bool:
        """Gives the line to whichever report of its writer it belongs to."""
        reports = self._busy.get(line.writer)
        if reports is None:
            if not role & (TRACEBACK | CRASH | LAUNCHER):
                return False
            reports = self._spare
        reports.position = line.position
        tracebacks, crashes, summary = reports.tracebacks, reports.crashes, reports.summary
        if (summary.busy or role & LAUNCHER) and summary.recognises(line):
            tracebacks.close()
        taken = (summary.busy or bool(role & LAUNCHER)) and summary.feed(line)
        if not taken and (crashes.busy or role & CRASH):
            taken = crashes.feed(line)
            if taken and crashes.has_signal:
                tracebacks.close()
        if not (taken and crashes.has_signal) and (tracebacks.busy or role & TRACEBACK):
            taken = tracebacks.feed(line, foreign) or taken
        self._track(line.writer, reports)
        return taken and not (role & TRIGGER and summary.busy and not tracebacks.busy)

    def _track(self, writer: Writer, reports: _Reports) -> None:
        if not reports.busy:
            self._busy.pop(writer, None)
        elif reports is self._spare:
            if len(self._busy) >= _MOST_WRITERS:
                self._close_reports()
            self._busy[writer], self._spare = reports, self._new_reports()

    def _new_reports(self) -> _Reports:
        summary = Summary(self._emit)

        def emit_raised(event: Raised, line: Line) -> None:
            worker = summary.worker
            if self._at_gap and not event.error.kind:  # cut off by our skimming, not in the log
                return
            if worker is not None:
                event = replace(
                    event, rank=worker.rank, host=worker.host, pid=worker.pid, time=worker.time, fate="fatal"
                )
            elif event.rank is not None:  # `spawn` counts only this node's processes
                line = replace(line, writer=line.writer._replace(rank=None, local_rank=event.rank))
                event = replace(event, rank=None)
            else:
                line.rank = _stated_rank(event.error.message, line)
            self._emit(event, line)

        return _Reports(Tracebacks(emit_raised), Crashes(self._emit), summary)

    def _skip(self) -> None:
        self._at_gap = True
        for writer, reports in list(self._busy.items()):
            reports.tracebacks.skip()
            reports.crashes.close()
            reports.summary.close()
            self._track(writer, reports)
        self._at_gap = False

    def _close_reports(self, before: float = float("inf"), writer: Writer | None = None) -> None:
        for whose, reports in list(self._busy.items()):
            if reports.position < before or whose == writer:
                reports.close()
                del self._busy[whose]

    def _read_message(self, rows: Rows, index: int, line: Line) -> None:
        body = line.body.strip()
        if ADVICE.match(body) or _NOT_EVIDENCE.match(body) or _is_warned_source(rows.texts, index):
            return
        fatal = severity.is_fatal(line)
        message = Message(
            text=line.text.rstrip(),
            body=body,
            following=tuple(self._following(rows, index, line.writer)),
            warning=not fatal and severity.is_mild(line),
            fatal=fatal,
        )
        line.rank = _stated_rank(body, line)
        if "Kill" in body and (found := _KILLED_PID.search(body)):
            line.pid = int(found[1])
        elif (reports := self._busy.get(line.writer)) and (worker := reports.summary.worker):
            line.rank, line.pid, line.host = worker.rank, worker.pid, worker.host
        self._emit(message, line)

    def _following(self, rows: Rows, index: int, writer: Writer) -> Iterable[Quote]:
        count = 0
        for later in range(index + 1, min(index + 1 + 2 * _FOLLOWING, len(rows.texts))):
            text = rows.texts[later]
            if text in STAND_INS or count == _FOLLOWING:
                return
            if text.strip() and (writer is NOBODY or prefixes.writer_of(text) == writer):
                count += 1
                yield Quote(rows.numbers[later], text.rstrip())

    def _read_counters(self, rows: Rows, start: int, end: int) -> None:
        """Reads the first and the last few steps of a stretch. Many ranks may print each of them."""
        first = steps_among(rows.texts, range(start, end))
        last = steps_among(rows.texts, range(end - 1, first[-1], -1)) if first else []
        for index in [*first, *reversed(last)]:
            self._read_counter(self._line(rows, index))

    def _read_counter(self, line: Line) -> None:
        counter = None if line.level in ("E", "F") or self._echo.is_replay(line) else counter_in(line.body)
        if counter and self._counters.advanced(line, counter):
            self._emit(Progress(text=line.text.strip()[:300], step=counter.values[-1], total=counter.total), line)

    def _emit(self, event: Event, line: Line) -> None:
        rank = event.rank
        self._echo.note(event)
        if rank is None and not isinstance(event, Exited):
            rank = line.rank if line.writer.rank is None else line.writer.rank
            rank = self._echo.rank_of(line) if rank is None else rank
        event = replace(
            event,
            rank=rank,
            host=event.host or line.host or line.writer.host,
            pid=event.pid or line.pid or line.writer.pid,
            time=event.time or clock.seconds(line.stamp),
            source=self._source.name,
            line=line.number,
            attempt=self._attempt,
        )
        if started := self._attempts.start_before(event):
            self._emit(started, line)
        if isinstance(event, _BEGINNINGS):
            self._starts.append(line.position)
            self._start_line = line.number
        if isinstance(event, _BEGINNINGS_AND_EXITS):  # torchrun restarts its workers without a word
            self._arrivals = Arrivals()
        self._attempts.note(event)
        self._kept.add(line.position, event, line.writer)


def _stated_rank(text: str, line: Line) -> int | None:
    """c10d and torch_npu name the rank that is speaking."""
    found = _GROUP_RANK.search(text) if line.rank is None and "Rank" in text else None
    return int(found[1] or found[2]) if found else line.rank


def _is_warned_source(texts: list[str], index: int) -> bool:
    """Under a warning, Python prints the line of code that gave it."""
    return index > 0 and texts[index].startswith("  ") and bool(re.search(r"\.py:\d+: \w*Warning: ", texts[index - 1]))
