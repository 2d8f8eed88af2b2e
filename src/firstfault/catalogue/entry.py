"""One entry of the catalogue: when it applies, and what to say."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Literal

from msgspec import Struct

from firstfault.language import Lang
from firstfault.verdict import Confidence

Role = Literal["cause", "consequence", "sign"]

FAMILIES = (
    "host-oom",
    "shm",
    "gpu-oom",
    "bad-index",
    "gpu-error",
    "gpu-hardware",
    "device-config",
    "install",
    "rendezvous",
    "network",
    "hang",
    "ddp-usage",
    "native-crash",
    "killed",
    "storage",
    "checkpoint",
    "data",
    "numerics",
    "launch-usage",
    "compile",
    "exception",
    "unknown",
    "replicas",
    "optimizer",
    "sampling",
    "resume",
    "slow",
)
USUAL_PRIORITY = 50

_OPTIONAL = re.compile(r"\[\?(.*?)\?\]", re.S)
_VALUE = re.compile(r"(?<!\$)\{([a-z_]+)\}")


class Words(Struct, frozen=True, forbid_unknown_fields=True):
    """A template in both languages.

    `{name}` takes a value. A part between `[?` and `?]` is left out unless all its values are known.
    Every entry has `{who}` ("rank 1 on node-a", "ranks 0-7" or "the job"); `{rank}`, `{host}` and, for
    an exception, `{kind}` and `{message}` (its first line) are there when known.
    """

    en: str
    zh: str = ""

    def names(self, *, optional: bool = True) -> set[str]:
        """The values that the templates take, with or without those in optional parts."""
        both = f"{self.en} {self.zh}"
        return set(_VALUE.findall(both if optional else _OPTIONAL.sub("", both)))

    def fill(self, lang: Lang, values: Mapping[str, str]) -> str:
        def keep(part: re.Match[str]) -> str:
            return part[1] if all(values.get(name) for name in _VALUE.findall(part[1])) else ""

        template = (self.zh if lang == "zh" else "") or self.en
        return _VALUE.sub(lambda name: values.get(name[1], "?"), _OPTIONAL.sub(keep, template)).strip()


class Fix(Words, frozen=True):
    when: tuple[str, ...] = ()  # shown only in a setting with one of these tags; `!tag` hides it; `a+b` is both
    needs: str = ""  # shown only if this value is known; with `!name`, only if it is not
    holds: str = ""  # shown only if this comparison of values is true

    @property
    def wanted(self) -> list[str]:
        return [tags for tags in self.when if not tags.startswith("!")]

    @property
    def barred(self) -> list[str]:
        return [tags[1:] for tags in self.when if tags.startswith("!")]


class Entry(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, dict=True):
    """An entry matches the text of one error: `Kind: message` of an exception, or a log line less its prefixes.

    An entry with no triggers, `kind`, `frames` or `raised_in` never matches text; a detector names it instead.
    """

    id: str  # `family.name`, permanent
    title: Words  # a few words, for lists
    summary: Words  # one sentence that begins with {who}; for a consequence, why it is not the cause
    explanation: Words | None = None
    readings: tuple[Words, ...] = ()  # a finding's evidence; one that lacks a value is left out
    fixes: tuple[Fix, ...] = ()  # likeliest first
    role: Role = "cause"
    confidence: Confidence = "confirmed"  # only if the matched line itself states the cause
    retry: bool = False
    deterministic: bool = False  # the same job is sure to fail in the same way, so restarts may end early
    deterministic_unless: str = ""  # it is not, in a case whose summary matches this

    triggers: tuple[str, ...] = ()  # case-sensitive literals; the text must hold one
    pattern: str = ""  # a regular expression that the text must also match; its named groups are values
    unless: str = ""  # the entry does not apply if the text matches this
    kind: str = ""  # the exception's type must match this
    frames: str = ""  # some frame of the traceback, written `file:function`, must match this
    raised_in: str = ""  # the innermost frame must match this
    values: tuple[str, ...] = ()  # optional patterns for more values, searched in the following lines too
    holds: str = ""  # the entry applies only if this comparison of its values is true
    implies: tuple[str, ...] = ()  # the tags that the error itself shows, such as the one framework that raises it
    priority: int = USUAL_PRIORITY  # of the entries that match, the highest wins: 10 a catch-all, 90 very specific

    bare: bool = False  # a line outside any traceback is a fault too: native code and schedulers write those
    explains: tuple[str, ...] = ()  # ids or families whose errors, wherever they stand, follow from this one
    supports: tuple[str, ...] = ()  # for a sign: the ids or families that it makes likelier
    asynchronous: bool = False  # reported at a later call than the faulty one, so the traceback misleads
    bystander: bool = False  # the rank that reports it was only waiting, so it is not named as the culprit

    @cached_property
    def family(self) -> str:
        return self.id.partition(".")[0]

    @property
    def reads_text(self) -> bool:
        return bool(self.triggers or self.kind or self.frames or self.raised_in)

    def is_deterministic(self, summary: str) -> bool:
        return self.deterministic and not (self.deterministic_unless and re.search(self.deterministic_unless, summary))

    def is_among(self, names: tuple[str, ...]) -> bool:
        return self.id in names or self.family in names
