"""The end of what a rank wrote. It is kept as written and masked when it is read, so that writing stays cheap."""

from __future__ import annotations

import threading

from firstfault import redact
from firstfault.record.files import MirroredFile

# Bytes before a cut that are kept to mask what follows it. A private key of 8192 bits fits.
_CONTEXT = 8 << 10


class OutputTail:
    def __init__(self, name: str) -> None:
        self.name = name
        self.file = MirroredFile(name)  # masked, and as recent as the last `update_file`
        self._raw = bytearray()
        self._hidden = 0  # bytes at the start of `_raw` that are only context
        self._cuts = 0
        self._lock = threading.Lock()
        # What `update_file` has done already. It has a lock of its own, so that the relay never waits for masking.
        self._masking = threading.Lock()
        self._seen = (0, 0)  # the cuts and the length of `_raw`
        self._lines = (0, 0)  # where the last whole line ends, in `_raw` and in the file

    def append(self, data: bytes, limit: int | None = None) -> None:
        with self._lock:
            self._raw += data
        if limit is not None and len(self._raw) - self._hidden > limit:
            self.keep_last(limit // 2)

    def keep_last(self, size: int) -> None:
        with self._lock:
            start = len(self._raw) - size
            if start > self._hidden:
                start = self._raw.find(b"\n", start, start + size // 2) + 1 or start
                self._hidden = min(start, _CONTEXT)
                del self._raw[: start - self._hidden]
                self._cuts += 1

    def mask_again(self) -> None:
        """More credentials have become known."""
        with self._lock:
            self._cuts += 1

    def content(self, last: int | None = None) -> bytes:
        """Masked. `last` counts bytes as they were written."""
        if last:
            with self._lock:
                before, data = self._from(max(self._hidden, len(self._raw) - last))
            return _masked(before, data)
        self.update_file()
        return self.file.content()

    def update_file(self) -> None:
        with self._masking:
            self._mask_new_output()

    def _mask_new_output(self) -> None:
        with self._lock:
            seen = (self._cuts, len(self._raw))
            if seen == self._seen:
                return
            start, kept = self._lines if self._cuts == self._seen[0] else (self._hidden, 0)
            before, data = self._from(start)
        # An unfinished line is masked again next time, since the rest may show it to hold a credential.
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        lines = _masked(before, data[:end])
        self.file.replace_from(kept, lines + _masked((before + data[:end])[-_CONTEXT:], data[end:]))
        self._seen, self._lines = seen, (start + end, kept + len(lines))

    def _from(self, start: int) -> tuple[bytes, bytes]:
        return bytes(self._raw[max(0, start - _CONTEXT) : start]), bytes(self._raw[start:])


def _masked(before: bytes, data: bytes) -> bytes:
    if not data:
        return b""
    text = redact.text(data.decode(errors="surrogateescape"), before=before.decode(errors="surrogateescape"))
    return text.encode(errors="surrogateescape")
