"""torchrun's log folder: `<log dir>/<run id>_<random>/attempt_<n>/<local rank>/`."""

from __future__ import annotations

import os
from pathlib import Path

import msgspec
from msgspec import Struct

from firstfault import log
from firstfault.errors import UsageError
from firstfault.launchers.spec import STDERR, STDOUT, Route

Streams = int | dict[int, int]  # a mask of STDOUT and STDERR, for all local ranks or for each


class LogSpec(Struct, frozen=True, kw_only=True):
    log_dir: str | None = None
    redirects: Streams = 0
    tee: Streams = 0
    shown: frozenset[int] = frozenset()  # empty for all
    stdout_filters: tuple[str, ...] = ()
    stderr_filters: tuple[str, ...] = ()


class TorchLogs:
    def __init__(self, spec: LogSpec, run_id: str) -> None:
        self._spec = spec
        root = spec.log_dir or os.path.join(os.environ.get("TMPDIR") or "/tmp", f"torchelastic_{os.urandom(4).hex()}")
        self._root = Path(root)
        self._run = None if root == os.devnull else self._root / f"{run_id.replace('/', '_')}_{os.urandom(4).hex()}"

    def folder(self, attempt: int, local_rank: int) -> Path | None:
        """Makes it. None where no files are wanted, or none were asked for and none can be made."""
        if self._run is None:
            return None
        folder = self._run / f"attempt_{attempt}" / str(local_rank)
        try:
            self._root.mkdir(0o777 if self._spec.log_dir else 0o700, parents=True, exist_ok=True)
            self._run.mkdir(0o700, exist_ok=True)
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if self._spec.log_dir and not attempt:
                raise UsageError(f"--log-dir {self._root} cannot be used: {error.strerror}; choose another") from None
            return None
        return folder

    def route(self, stream: int, folder: Path | None, local_rank: int, prefix: str) -> Route:
        spec = self._spec
        teed = _mask(spec.tee, local_rank) & stream
        saved = folder is not None and (teed or _mask(spec.redirects, local_rank) & stream)
        shown = not spec.shown or local_rank in spec.shown
        if folder is None or not saved:
            return Route(console=stream if shown else None)
        name, filters = {STDOUT: ("stdout", spec.stdout_filters), STDERR: ("stderr", spec.stderr_filters)}[stream]
        file = str(folder / f"{name}.log")
        if not (teed and shown):
            return Route(file=file, own_file=True)
        matches_file = str(folder.with_name(f"filtered_{name}.log")) if filters else None
        return Route(
            console=stream, prefix=prefix, file=file, own_file=True, matches_file=matches_file, matches=filters
        )

    def remove_if_empty(self) -> None:
        """A temporary folder that nothing was written to would only be litter."""
        if not self._spec.log_dir:
            with log.suppress(OSError):
                for folder, _, _ in os.walk(self._root, topdown=False):
                    os.rmdir(folder)


def pass_on_error_file(worker_file: Path, own_file: str, code: int) -> None:
    """Whoever started us with TORCHELASTIC_ERROR_FILE expects the first failure's `@record` file there."""
    with log.suppress(OSError, msgspec.DecodeError):
        error = msgspec.json.decode(worker_file.read_bytes(), type=dict)
        if isinstance(message := error.get("message"), dict):
            message["errorCode"] = code
        Path(own_file).parent.mkdir(parents=True, exist_ok=True)
        Path(own_file).write_bytes(msgspec.json.encode(error))


def _mask(streams: Streams, local_rank: int) -> int:
    return streams if isinstance(streams, int) else streams.get(local_rank, 0)
