"""Flags for the commands that start a job: each has a variable, and all that follows the script is the script's."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from firstfault.cli.parser import Parser
from firstfault.errors import UsageError

Convert = Callable[[str], Any]
T = TypeVar("T")
# Whose flag it is: the stock launcher's, that of Paddle's old launcher, or one that only a newer release has.
Origin = Literal["stock", "legacy", "newer", "ours"]


class UnknownFlag(UsageError):
    """A typo, unless the installed stock launcher knows it."""


class JobParser(Parser):
    """argparse alone would also read the script's arguments, and reject one such as `--r=16` as ambiguous."""

    def __init__(self, command: str, *, usage: str, description: str, example: str) -> None:
        super().__init__(command, usage=usage, description=description, example=example)
        self._takes_value = {"-h": False, "--help": False}
        self._dests = {"-h": "help", "--help": "help"}
        self._origins: dict[str, Origin] = {"-h": "stock", "--help": "stock"}
        self._read: list[str] = []
        self._variables: dict[str, tuple[str, Convert]] = {}
        self._defaults_by_dest: dict[str, object] = {}
        self.given: set[str] = set()  # by flag or by variable
        self.overridden: list[str] = []  # variables that won over a flag that said otherwise
        self.skipped: list[UnknownFlag] = []

    def flag(
        self,
        *names: str,
        convert: Convert | None = str,
        default: object = None,
        variable: str | None = None,
        metavar: str | None = None,
        help: str = argparse.SUPPRESS,
        origin: Origin = "stock",
    ) -> None:
        """With no `convert`, it is a switch. Hyphens and underscores are both accepted."""
        dest = next((name for name in names if name.startswith("--")), names[0]).lstrip("-").replace("-", "_")
        kind: dict[str, Any] = {"type": convert, "metavar": metavar} if convert else {"action": "store_true"}
        self.add_argument(*names, dest=dest, default=argparse.SUPPRESS, help=help, **kind)
        self._takes_value |= dict.fromkeys(names, convert is not None)
        self._dests |= dict.fromkeys(names, dest)
        self._origins |= dict.fromkeys(names, origin)
        self._defaults_by_dest[dest] = default if convert else False
        if variable:
            self._variables[dest] = variable, convert or boolean

    def knows(self, name: str) -> bool:
        return name.replace("_", "-") in (known.replace("_", "-") for known in self._dests)

    def flags_of(self, *origins: Origin) -> list[str]:
        """Those that were read, each spelled out as `--name` or `--name=value`."""
        return [flag for flag in self._read if self._origins[flag.partition("=")[0]] in origins]

    def read(
        self, argv: Sequence[str], variables_win: Callable[[str], bool] = lambda _: False, *, skip_unknown: bool = False
    ) -> argparse.Namespace:
        """The flags, with the script and its arguments as `rest`."""
        self._read, rest = self._split(list(argv), skip_unknown)
        values = vars(self.parse_args(self._read))
        for dest, (variable, convert) in self._variables.items():
            if (text := os.environ.get(variable)) and (dest not in values or variables_win(variable)):
                value = from_variable(variable, text, convert)
                if values.get(dest, value) != value:
                    self.overridden.append(variable)
                values[dest] = value
        self.given = set(values)
        return argparse.Namespace(**self._defaults_by_dest | values, rest=rest)

    def _split(self, argv: list[str], skip_unknown: bool = False) -> tuple[list[str], list[str]]:
        flags = []
        while argv and argv[0].startswith("-") and argv[0] != "-":
            if (word := argv.pop(0)) == "--":
                break
            name, equals, value = word.partition("=")
            if not name.startswith("--") and self._takes_value.get(word[:2]) and len(name) > 2:
                name, equals, value = word[:2], "=", word[2:]
            elif word[:2] in self._takes_value and f"-{word[2:3]}" in self._takes_value:  # `-mt3`
                name, equals, value = word[:2], "", ""
                argv.insert(0, f"-{word[2:]}")
            try:
                name = self._resolve(name)
            except UnknownFlag as unknown:
                if not skip_unknown:
                    raise
                self.skipped.append(unknown)
                continue
            if self._takes_value[name] and not equals and argv and not argv[0].startswith("--"):
                equals, value = "=", argv.pop(0)
            flags.append(f"{name}{equals}{value}")
        return flags, argv

    def _resolve(self, word: str) -> str:
        """A unique prefix stands for its flag. The stock launcher's flags come first, so ours make none ambiguous."""
        spelled = {name.replace("_", "-"): name for name in self._dests}
        wanted = word.replace("_", "-")
        if wanted in spelled:
            return spelled[wanted]
        matches = [name for plain, name in spelled.items() if word.startswith("--") and plain.startswith(wanted)]
        matches = [name for name in matches if self._origins[name] == "stock"] or matches
        if len({self._dests[name] for name in matches}) == 1:
            return matches[0]
        if matches:
            raise UsageError(f"{word} could mean {' or '.join(matches)}; spell it out")
        from difflib import get_close_matches

        close = get_close_matches(wanted, spelled, 1, 0.75)
        way_out = f"did you mean {spelled[close[0]]}?" if close else f"see `{self.prog} --help`"
        raise UnknownFlag(f"{word} is not a flag; {way_out}")


def from_variable(variable: str, text: str, convert: Callable[[str], T]) -> T:
    try:
        return convert(text)
    except (ValueError, argparse.ArgumentTypeError) as error:
        raise UsageError(f"the variable {variable}: {error}; correct or unset it") from None


def boolean(text: str) -> bool:
    if text.lower() in ("1", "true", "t", "yes", "y", "on"):
        return True
    if text.lower() in ("0", "false", "f", "no", "n", "off"):
        return False
    with contextlib.suppress(ValueError):  # torchrun takes any number
        return bool(int(text))
    raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false (1 or 0)")


def integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def whole(low: int, high: int | None = None) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if low <= (value := integer(text)) and (high is None or value <= high):
            return value
        bounds = f"{low} or more" if high is None else f"from {low} to {high}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {bounds}")

    return convert


def seconds(text: str) -> float:
    try:
        if math.isfinite(value := float(text)) and value >= 0:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def one_of(*choices: str) -> Callable[[str], str]:
    def convert(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return convert


def node_range(text: str) -> tuple[int, int]:
    low, colon, high = text.partition(":")
    with contextlib.suppress(ValueError):
        if 0 < (least := int(low)) <= (most := int(high if colon else low)):
            return least, most
    raise argparse.ArgumentTypeError(f"{text!r} is not N or MIN:MAX, with 0 < MIN <= MAX")


def listing(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def path_list(text: str) -> tuple[str, ...]:
    """Separated as in PATH."""
    return tuple(filter(None, text.split(os.pathsep)))


port = whole(0, 65535)
