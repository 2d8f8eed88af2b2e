"""Plays one round: waits for each strike's moment, deals it, and lets the job come to its end."""

import contextlib
import os
import shutil
import signal
import time

from firstfault.process.handle import ProcessHandle

TIMEOUT = 120
SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "terminate": signal.SIGTERM, "interrupt": signal.SIGINT}
_LONGEST_SUSPENSION = 4.0  # of a launcher, which no one but its user can wake
_LONGEST_STALL = 8.0  # a job waits for its reader; only a launcher that was told to stop is gone by then


def send(pids, number):
    for pid in pids:
        ProcessHandle(pid).send(number, "chaos")


class Stuck(Exception):
    """What the round was waiting for when its time ran out."""


def ends_job(strike, plan):
    if strike.act == "kill rank":
        return plan.mode != "restarts"
    return strike.act.startswith(("kill", "terminate", "interrupt")) and strike.act != "kill side"


class Round:
    def __init__(self, plan, nodes):
        self.plan, self.nodes = plan, nodes
        self.dealt = []  # the strikes that hit something
        self.killed = []  # the pids of ranks
        self.told_to_end = self.survivors_told_to_end = False
        self._undoings = []
        self._deadline = time.monotonic() + TIMEOUT

    def play(self):
        for strike in self.plan.strikes:
            if not strike.early:
                self._let_ranks_end()
            self._deal(strike, self.nodes[strike.node])
        self._let_ranks_end()
        if len(self.nodes) > 1 and not self.told_to_end:
            # The ranks need no other node, so they go on working when one has ended.
            self._wait(lambda: any(node.over for node in self.nodes), "a launcher to end", 0.02)
            self.survivors_told_to_end = True
            for node in self.nodes:
                (node.control / "end").touch()
        self._wait(lambda: all(node.over for node in self.nodes), "the launcher to end", 0.02)
        if self.hit("kill launcher"):  # its supervisor is still at work
            self._wait(lambda: not any(node.find("supervisor") for node in self.nodes), "the supervisor to end", 0.1)
        for node in self.nodes:
            if node.reader:  # a detached writer may be waiting for it
                node.reader.stalled = False

    def hit(self, *acts, node=None):
        return [strike for strike in self.dealt if strike.act in acts and node in (None, self.nodes[strike.node])]

    def doomed(self):
        return any(ends_job(strike, self.plan) for strike in self.dealt)

    def _let_ranks_end(self):
        """A job that has been dealt its death must end without this."""
        if not (self.told_to_end or self.doomed()):
            due = time.monotonic() + self.plan.runs_on
            self._wait(lambda: time.monotonic() >= due, "time to pass", 0.02)
            self.told_to_end = True
            for node in self.nodes:
                (node.control / "end").touch()

    def _deal(self, strike, node):
        verb, victim = strike.act.split()
        self._wait(lambda: node.over or node.reached(strike.moment) or self.doomed(), strike.moment)
        time.sleep(strike.delay)
        if verb not in SIGNALS:
            getattr(self, f"_{verb}")(strike, node)
            self.dealt.append(strike)
        elif pids := self._victims(strike, node, victim):
            self._signal(strike, node, [pids[strike.pick % len(pids)]] if victim == "rank" else pids)
            self.dealt.append(strike)

    def _victims(self, strike, node, victim):
        found = []

        def look():
            found[:] = node.find(victim)
            return found or node.over or not strike.early or node.reached("running")

        self._wait(look, f"a {victim}")
        return found or node.find(victim)

    def _signal(self, strike, node, pids):
        send(pids, SIGNALS[strike.act.split()[0]])
        if strike.act == "kill rank":
            self.killed += pids
        if not strike.act.startswith("stop"):
            return
        unguarded = strike.act == "stop launcher" or (strike.act == "stop supervisor" and self.doomed())
        if lasts := strike.lasts or (unguarded and _LONGEST_SUSPENSION):
            self._undo_in(lasts, lambda: send(set(pids) & set(node.jobs.survivors()), signal.SIGCONT))

    def _fill(self, strike, node):
        filler = node.disk / "filler"
        with filler.open("ab", buffering=0) as file, contextlib.suppress(OSError):
            while file.write(bytes(1 << 20)):
                pass
        if strike.lasts:
            self._undo_in(strike.lasts, lambda: filler.unlink(missing_ok=True))

    def _close(self, strike, node):
        node.reader.leaving = True
        node.reader.join()

    def _stall(self, strike, node):
        node.reader.stalled = True
        self._undo_in(strike.lasts or _LONGEST_STALL, lambda: setattr(node.reader, "stalled", False))

    def _flood(self, strike, node):
        """Now and then with more than we keep in memory."""
        total = 20_000_000 if strike.pick % 3 == 0 else 2_000_000
        with contextlib.suppress(FileExistsError):
            os.symlink(str(total // self.plan.ranks), node.control / "flood")

    def _remove(self, strike, node):
        shutil.rmtree(node.run_folder, ignore_errors=True)

    def _undo_in(self, seconds, undo):
        self._undoings.append((time.monotonic() + seconds, undo))

    def _wait(self, condition, what, pause=0.003):
        while not condition():
            now = time.monotonic()
            if now > self._deadline:
                raise Stuck(what)
            for undoing in [undoing for undoing in self._undoings if undoing[0] <= now]:
                self._undoings.remove(undoing)
                undoing[1]()
            time.sleep(pause)
