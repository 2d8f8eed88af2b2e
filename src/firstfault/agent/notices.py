"""What we say while a job runs."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from firstfault import log, redact
from firstfault.language import Lang, tr
from firstfault.process.output.console import Console


class Notices:
    """Safe to call from any thread; never blocks or raises."""

    def __init__(self, lang: Lang) -> None:
        self.console = Console(self.cannot_write)
        self._lang = lang
        self._warned: set[str] = set()

    def say(self, *lines: str) -> None:
        self.show("\n".join(f"firstfault: {line}" for line in lines))

    def show(self, text: str) -> None:
        encoding = sys.stderr.encoding if sys.stderr else "utf-8"
        try:
            data = text.encode(encoding)
        except UnicodeEncodeError:
            from firstfault.report.safe import encodable

            data = encodable(text, encoding).encode(encoding, "replace")
        self.console.say(data + b"\n")

    def warn(self, text: str, topic: str | None = None) -> None:
        """Once for each topic."""
        if (topic or text) not in self._warned:
            self._warned.add(topic or text)
            self.say(f"{tr(self._lang, 'warning: ', '警告：')}{text}")

    def cannot_write(self, where: str | Path, error: Exception) -> None:
        log.swallowed(error)
        why = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
        en = f"cannot write to {where} ({why}); the job goes on"
        self.warn(tr(self._lang, en, f"无法写入 {where}（{why}），作业不受影响"), topic=why)

    @contextlib.contextmanager
    def harmless(self, part: str) -> Iterator[None]:
        """A bug of ours in here costs one warning."""
        try:
            yield
        except Exception as error:
            log.swallowed(error)
            why = redact.text(repr(error))[:200]
            en = f"our {part} failed ({why}); the job is not affected"
            self.warn(tr(self._lang, en, f"firstfault 的 {part} 出错（{why}），作业不受影响"), topic=part)
