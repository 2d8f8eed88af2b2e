"""Removes old successful runs from the default place: only folders that we named, holding only files that we wrote."""

from __future__ import annotations

import stat
from pathlib import Path

import msgspec

from firstfault import log
from firstfault.errors import InputError
from firstfault.events.job import Ended
from firstfault.record import codec, layout, reading

KEPT = 20


class _NotOurs(Exception):
    """Something in a run folder may be the user's."""


def prune(home: Path) -> None:
    with log.suppress(OSError):
        runs = [run for run in home.iterdir() if layout.is_default_name(run.name)]
        runs.sort(key=lambda run: run.lstat().st_mtime, reverse=True)
        for run in runs[KEPT:]:
            with log.suppress(OSError, InputError, _NotOurs):
                _remove_if_ours(run)


def _remove_if_ours(run: Path) -> None:
    """File by file, so that one which appears meanwhile stays, and its folder with it."""
    parts, shared = _listing(run)
    if not parts or not all(map(_succeeded, parts)) or reading.is_alive(run):
        return
    prefixes = tuple(f".{header.job}." for header in map(_own_header, parts) if header.job)
    if not all(file.name.startswith(prefixes) for file in shared):
        raise _NotOurs
    contents = [_own_contents(part) for part in parts]
    for file in shared:
        file.unlink()
    for folders, files in contents:
        for file in files:
            file.unlink()
        for folder in folders:
            folder.rmdir()
    run.rmdir()


def _listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """Its folders and its regular files. A successful run of ours holds nothing else, and no link."""
    if folder.is_symlink():
        raise _NotOurs
    modes = {path: path.lstat().st_mode for path in folder.iterdir()}
    folders, files = ([path for path, mode in modes.items() if kind(mode)] for kind in (stat.S_ISDIR, stat.S_ISREG))
    if len(folders) + len(files) < len(modes):
        raise _NotOurs
    return folders, files


def _own_header(part: Path) -> layout.Header:
    try:
        header = msgspec.json.decode((part / layout.HEADER).read_bytes(), type=layout.Header)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise _NotOurs from None
    if header.chosen or header.run != part.parent.name or header.format > layout.FORMAT:
        raise _NotOurs
    return header


def _own_contents(part: Path) -> tuple[list[Path], list[Path]]:
    """The folders, ending with the part itself, and the files."""
    folders, files = _listing(part)
    for folder in folders:
        deeper, inner = _listing(folder)
        if deeper or folder.name not in (layout.OUTPUT, layout.FLIGHT):
            raise _NotOurs
        files = inner + files
    if not all(layout.is_part_file(file.relative_to(part).as_posix()) for file in files):
        raise _NotOurs
    return [*folders, part], files


def _succeeded(part: Path) -> bool:
    """At every attempt: a run that recovered still holds a failure."""
    journal = part / layout.JOURNAL
    events = codec.decode(journal.read_bytes()) if journal.is_file() else ()
    outcomes = [event.ok for event in events if isinstance(event, Ended)]
    return bool(outcomes) and all(outcomes)
