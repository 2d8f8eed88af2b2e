"""Opens run folders, whether they are finished, still growing or were cut off."""

from __future__ import annotations

import contextlib
import math
import os
import platform
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from firstfault import redact
from firstfault.errors import InputError
from firstfault.events.base import Event
from firstfault.events.job import Ended, Launched, Output, RankStarted
from firstfault.events.machine import CutOff, Sample
from firstfault.events.training import Steps
from firstfault.record import codec, grouping, layout, lock, peers, steps

_QUIET = 30.0  # without locks, a part whose samples are older than this has ended
_DEEPEST_RUN = 4  # folders below the one given, as in sweep/DATE/TRIAL/.firstfault/RUN


def is_run(path: str | os.PathLike[str]) -> bool:
    return bool(_part_folders(Path(path)))


def latest_run() -> Path:
    """The newest run started from this directory or, failing that, in the fallback places."""
    for home in layout.homes():
        started = {run: max(map(_header_time, found)) for run in _folders(home) if (found := _part_folders(run))}
        if started:
            return max(started, key=started.__getitem__)
    raise InputError(f"no run was found under {layout.DEFAULT_HOME}/; give a run folder or a log, or - to read a paste")


def runs_under(folder: Path, depth: int = _DEEPEST_RUN) -> Iterator[Path]:
    """The run folders inside a folder that is not one itself, such as `.firstfault` or the parent of a sweep."""
    for inner in sorted(_folders(folder)) if depth else ():
        if inner.name.startswith(".") and inner.name != layout.DEFAULT_HOME:
            continue
        if is_run(inner):
            yield inner
        elif not inner.is_symlink():
            yield from runs_under(inner, depth - 1)


def jobs(runs: Iterable[str | os.PathLike[str]]) -> list[list[grouping.Part]]:
    """The jobs in these run folders, the newest last. A part and its copy in another folder count once."""
    folders = sorted({_whole(part) for run in runs for part in _part_folders(Path(run))}, reverse=True)
    return grouping.by_job({(part.path.name, part.header): part for part in map(_described, folders)}.values())


def parts(path: str | os.PathLike[str]) -> list[Path]:
    """The parts of the newest job in the folder: a --run-dir that is used again keeps its earlier jobs too."""
    folders = _part_folders(Path(path))
    if not folders:
        raise InputError(f"{path} is not a run folder; those are made under {layout.DEFAULT_HOME}/ or by --run-dir")
    return [part.path for part in jobs([path])[-1]] if len(folders) > 1 else [_whole(folders[0])]


def load(path: str | os.PathLike[str]) -> list[Event]:
    """The events of the newest job in the folder."""
    return load_job(parts(path))


def load_job(found: Sequence[Path]) -> list[Event]:
    """Earlier releases stored messages unmasked. Output is masked when it is parsed or shown."""
    events = peers.merged({part.name: load_part(part) for part in found}, (_read(part / peers.FILE) for part in found))
    return [event if isinstance(event, Output | Sample | Steps) else redact.data(event) for event in events]


def load_part(part: Path) -> list[Event]:
    alive = _alive(part)  # asked first, or a run that ends as we read would look cut off
    events = [*codec.decode(_read(part / layout.JOURNAL)), *codec.decode(_read(part / layout.SAMPLES))]
    events += steps.joined(codec.decode(_read(part / layout.STEPS)))
    events += codec.decode(_read(part / layout.CHECKPOINTS))
    host = _header(part).host
    own = [event for event in events if event.host == host]
    attempt = max((event.attempt for event in own), default=0)
    if own and not any(isinstance(event, Ended) and event.attempt == attempt for event in own) and not alive:
        events.append(CutOff(host=host, attempt=attempt, time=max(event.time or 0.0 for event in own)))
    for file in sorted((part / layout.OUTPUT).glob("*.log")):
        if (named := layout.parse_output_name(file.name)) and (text := _read(file).decode(errors="replace")):
            attempt, rank = named
            events.append(Output(text=text, source=layout.output_name(*named), attempt=attempt, rank=rank, host=host))
    return events


def is_alive(path: str | os.PathLike[str]) -> bool:
    return any(map(_alive, _part_folders(Path(path))))


def published(path: str | os.PathLike[str], name: str) -> list[bytes]:
    """That file of each part that has one."""
    return [content for part in parts(path) if (content := _read(part / name))]


def _folders(path: Path) -> list[Path]:
    try:
        return [Path(entry.path) for entry in os.scandir(path) if entry.is_dir()]
    except OSError:
        return []


def _part_folders(run: Path) -> list[Path]:
    candidates = [run, *_folders(run)]
    return [part for part in candidates if os.path.isfile(part / layout.HEADER) and os.path.isfile(part / layout.LOCK)]


def _described(part: Path) -> grouping.Part:
    header = _header(part)
    own = [event for event in codec.decode(_read(part / layout.JOURNAL)) if event.host in (None, header.host)]
    started = (event for event in own if isinstance(event, RankStarted))
    return grouping.Part(
        path=part,
        header=header,
        launches=tuple(event for event in own if isinstance(event, Launched)),
        seats=frozenset((event.attempt, event.rank) for event in started if event.rank is not None),
        until=math.inf if _alive(part) else _last_time(part),
    )


def _whole(part: Path) -> Path:
    """The part, or the copy that its launcher made elsewhere when the disk was full."""
    header = _header(part)
    elsewhere = [] if header.copy else [home / header.run / part.name for home in layout.homes()]
    return next((copy for copy in elsewhere if os.path.isfile(copy / layout.HEADER) and _header(copy).copy), part)


def _header(part: Path) -> layout.Header:
    try:
        header = msgspec.json.decode(_read(part / layout.HEADER), type=layout.Header)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return layout.Header()
    if header.format > layout.FORMAT:
        raise InputError(f"{part.parent} is in run folder format {header.format}; upgrade firstfault to read it")
    return header


def _header_time(part: Path) -> float:
    with contextlib.suppress(InputError):
        return _header(part).started
    return 0.0


def _last_time(part: Path) -> float:
    lines = b"\n".join(_read(part / name)[-(1 << 16) :] for name in (layout.JOURNAL, layout.SAMPLES))
    host = _header(part).host  # the events of other nodes go by other clocks
    return max((event.time or 0.0 for event in codec.decode(lines) if event.host == host), default=0.0)


def _alive(part: Path) -> bool:
    held = lock.is_held(part / layout.LOCK)
    # Some cluster file systems keep locks to the machine that took them.
    if held or (held is not None and _header(part).host == platform.node()):
        return held
    ended = any(isinstance(event, Ended) for event in codec.decode(_read(part / layout.JOURNAL)[-4096:]))
    return not ended and time.time() - _last_time(part) < _QUIET


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; a run folder is private to its owner") from None
