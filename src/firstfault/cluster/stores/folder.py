"""A store of hidden files in a folder that the nodes share."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, keys: Sequence[str]) -> list[str | None]:
        return [self._read(self._path(key)) for key in keys]

    def put(self, key: str, value: str) -> None:
        draft = self._path(f"{key}.new")
        with open(draft, "w", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW, 0o600)) as file:
            file.write(value)
        draft.replace(self._path(key))

    def _path(self, key: str) -> Path:
        return self._folder / f".{key.replace('/', '.')}"

    @staticmethod
    def _read(path: Path) -> str | None:
        try:
            return path.read_text(errors="replace")
        except FileNotFoundError:
            return None
