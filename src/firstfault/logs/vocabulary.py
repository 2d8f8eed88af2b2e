"""The literals that make a row worth parsing: the catalogue's triggers, and those of the parsers."""

from __future__ import annotations

from functools import lru_cache

from firstfault.logs import (
    arrivals,
    attempts,
    crashes,
    launchers,
    losses,
    own_words,
    python_lines,
    settings,
    severity,
    summary,
    watchdog,
)
from firstfault.logs.scanner import Scanner, occurrences

# What a row may be, as bits.
TRIGGER, TRACEBACK, CRASH, LAUNCHER, BOUNDARY, LOSS, FATAL, ARRIVAL, WATCHDOG = 1, 2, 4, 8, 16, 32, 64, 128, 256
OWN = 512


class Vocabulary:
    def __init__(self, triggers: tuple[str, ...]) -> None:
        # A row is one line, so of a trigger with several only the longest can be looked for.
        lines = tuple(line for trigger in triggers if (line := max(trigger.split("\n"), key=len)))
        groups = {
            TRIGGER: lines,
            TRACEBACK: python_lines.LITERALS,
            CRASH: crashes.LITERALS,
            LAUNCHER: launchers.LITERALS + summary.LITERALS,
            BOUNDARY: attempts.LITERALS,
            LOSS: losses.LITERALS,
            FATAL: severity.LITERALS,
            ARRIVAL: arrivals.LITERALS,
            WATCHDOG: watchdog.LITERALS,
            OWN: own_words.LITERALS,
        }
        self.roles: dict[bytes, int] = {}
        for role, literals in groups.items():
            for literal in map(str.encode, literals):
                self.roles[literal] = self.roles.get(literal, 0) | role
        self.tags: dict[bytes, list[str]] = {}
        for tag, signs in settings.SIGNS.items():
            for sign in signs:
                self.tags.setdefault(sign.encode(), []).append(tag)
        self.traceback = python_lines.HEADER.encode()
        self.links = tuple(map(str.encode, python_lines.LINKS))
        self.arrivals = frozenset(map(str.encode, arrivals.LITERALS))
        self.watchdog = frozenset(map(str.encode, watchdog.OF_EACH_RANK))
        self.exceptions = frozenset(map(str.encode, python_lines.EXCEPTION_LITERALS))
        self.skimmed = self.roles.keys() - {python_lines.FRAME_LITERAL.encode()}
        self.scanner = Scanner(tuple(sorted(self.roles.keys() | self.tags.keys())))

    def has_trigger(self, rows: list[str]) -> bool:
        return any(role & TRIGGER for role in self.survey(rows)[0].values())

    def survey(self, rows: list[str]) -> tuple[dict[int, int], dict[int, list[bytes]], set[str]]:
        """By index, the roles of the rows that hold a literal and the literals they hold; then the tags seen."""
        data = "\n".join(rows).encode(errors="replace")
        found = self.scanner.first(data)
        hits = sorted(
            (at, literal)
            for literal, first in found.items()
            if literal in self.roles
            for at in occurrences(data, literal, first)
        )
        roles: dict[int, int] = {}
        literals: dict[int, list[bytes]] = {}
        row = done = 0
        for at, literal in hits:
            row += data.count(b"\n", done, at)
            done = at
            roles[row] = roles.get(row, 0) | self.roles[literal]
            literals.setdefault(row, []).append(literal)
        return roles, literals, {tag for literal in found for tag in self.tags.get(literal, ())}


@lru_cache(maxsize=4)
def vocabulary_for(triggers: tuple[str, ...]) -> Vocabulary:
    return Vocabulary(triggers)
