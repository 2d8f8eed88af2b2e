"""A text made ready for a hundred patterns, nearly none of which it holds."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

Span = tuple[int, int]

_DIGITS = b"0123456789"
_SHORT = 2_000  # bytes, below which a text is searched faster than its distinct words are found


class Haystack:
    def __init__(self, text: str) -> None:
        self.text = text
        # Only ASCII is lowered, since other letters may change the length.
        lowered = text.encode(errors="surrogatepass").lower()
        self.lowered = lowered.decode(errors="surrogatepass")
        words = lowered.translate(None, _DIGITS)
        if len(words) > _SHORT:  # without their numbers, the lines of a log repeat
            words = b" ".join(set(b" ".join(set(words.splitlines())).split()))
        self.words = words.decode(errors="surrogatepass")


def hint(literal: str) -> str:
    """What `Haystack.words` holds if the text holds the literal, which has no space in it."""
    return literal.encode().lower().translate(None, _DIGITS).decode()


class Pattern:
    """A regular expression that is compiled when first used. Most jobs use few of ours."""

    def __init__(self, source: str) -> None:
        self._source = source

    @functools.cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self._source, re.ASCII)

    def match(self, text: str, start: int = 0, end: int | None = None) -> re.Match[str] | None:
        return self._compiled.match(text, start, len(text) if end is None else end)

    def search(self, text: str, start: int = 0, end: int | None = None) -> re.Match[str] | None:
        return self._compiled.search(text, start, len(text) if end is None else end)

    def finditer(self, text: str, start: int = 0, end: int | None = None) -> Iterator[re.Match[str]]:
        return self._compiled.finditer(text, start, len(text) if end is None else end)

    def findall(self, text: str) -> list[str]:
        return self._compiled.findall(text)
