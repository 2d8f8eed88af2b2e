"""Shortening text without spoiling the launcher's masking, which comes later and knows a credential only when whole.

A cut never falls inside a word or a PEM block, nor near a word that may be the label of a credential.
"""

from __future__ import annotations

_GAP = "[...]"
_LABELS = ("key", "token", "secret", "pass", "pwd", "auth", "bearer", "basic", "cred", "cookie", "sig")
_REACH = 8  # words from a label to the end of its value: `password = "correct horse battery staple"`
_PEM_BEGIN, _PEM_END = "-----BEGIN", "-----END"


def head(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{_head(text, limit)} {_GAP}".lstrip()


def both_ends(text: str, limit: int) -> str:
    """A DataLoader's message ends with the original error, so both ends are kept."""
    return text if len(text) <= limit else f"{_head(text, limit // 2)}\n{_GAP}\n{_tail(text, limit // 2)}"


def path_tail(path: str, limit: int) -> str:
    return path if len(path) <= limit else path[-limit - 1 :].partition("/")[2] or _GAP


def _head(text: str, limit: int) -> str:
    kept = _without_last_word(text[: limit + 1] + ".")
    while _ends_in_pem(kept) or _ends_near_label(kept):
        kept = _without_last_word(kept)
    return kept


def _tail(text: str, limit: int) -> str:
    start = _next_word(text, len(text) - limit - 1)
    while start < len(text) and (_inside_pem(text, start) or _ends_near_label(text[max(0, start - limit) : start])):
        start = _next_word(text, start)
    return text[start:]


def _ends_in_pem(text: str) -> bool:
    _, begun, block = text.rpartition(_PEM_BEGIN)
    return bool(begun) and "-----" not in block.partition(_PEM_END)[2]


def _inside_pem(text: str, position: int) -> bool:
    end = text.find(_PEM_END, position)
    return end >= 0 and text.find(_PEM_BEGIN, position, end) < 0


def _without_last_word(text: str) -> str:
    return "".join(text.rsplit(None, 1)[:-1])


def _next_word(text: str, position: int) -> int:
    """Where the first word begins that lies wholly after this position."""
    rest = ("." + text[position:]).split(None, 1)[1:]
    return len(text) - len("".join(rest))


def _ends_near_label(text: str) -> bool:
    last = " ".join(text.rsplit(None, _REACH)[-_REACH:]).lower()
    return any(label in last for label in _LABELS)
