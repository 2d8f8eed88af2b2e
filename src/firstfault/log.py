"""Our own log, for finding out why firstfault did what it did. `FIRSTFAULT_LOG=debug` writes it to stderr."""

from __future__ import annotations

import contextlib
import os
from types import TracebackType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from logging import Logger


def _logger() -> Logger:
    import logging  # only when asked for: it would be a tenth of our start

    from firstfault import redact

    class Masking(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return redact.text(super().format(record))

    handler = logging.StreamHandler()
    handler.setFormatter(Masking("firstfault[%(process)d] %(asctime)s %(threadName)s: %(message)s"))
    logger = logging.Logger("firstfault")  # outside the tree of loggers, which under `spawn` is the caller's
    logger.addHandler(handler)
    return logger


_LOGGER = _logger() if os.environ.get("FIRSTFAULT_LOG", "").lower() == "debug" else None


def debug(message: str, *values: object) -> None:
    if _LOGGER:
        _LOGGER.debug(message, *values)


def swallowed(error: BaseException) -> None:
    if _LOGGER:
        _LOGGER.debug("swallowed an error", exc_info=error)


class suppress(contextlib.suppress):
    """As `contextlib.suppress`, but the log gets the traceback."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if (suppressed := super().__exit__(kind, error, traceback)) and error:
            swallowed(error)
        return suppressed
