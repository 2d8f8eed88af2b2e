"""Our own flags, which `run`, `paddle` and `watch` share."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

from firstfault.agent.options import Options
from firstfault.cli.flags import Convert, JobParser, listing, one_of, path_list, seconds
from firstfault.errors import UsageError
from firstfault.events.training import FINDING_FAMILIES
from firstfault.language import Lang, default_lang
from firstfault.launchers.spec import Policy

if TYPE_CHECKING:
    from firstfault.launchers.allocation import Allocation


def add_own(parser: JobParser, name: str, metavar: str | None, help: str, convert: Convert | None = None) -> None:
    """With no `metavar`, it is a switch."""
    variable = "FIRSTFAULT_" + name[2:].upper().replace("-", "_")
    convert = (convert or str) if metavar else None
    parser.flag(name, convert=convert, variable=variable, metavar=metavar, help=help, origin="ours")


def add_shared(parser: JobParser) -> None:
    add_own(parser, "--run-dir", "DIR", "this run's folder (default: under .firstfault/)")
    add_own(parser, "--stall-after", "S", "say who waits for whom after S s (default 120)", seconds)
    add_own(parser, "--hang-timeout", "S", "end a job that has stalled for S s (default off)", seconds)
    add_own(parser, "--status-every", "S", "print each rank's state and usage every S s", seconds)
    add_own(parser, "--stop-on", "LIST", "end the job at a finding, such as numerics", families)
    add_own(parser, "--debug", None, "synchronous CUDA, index and NaN checks; slower")
    add_own(parser, "--on-failure", "CMD", "run CMD with the verdict's JSON on stdin")
    add_own(parser, "--lang", "en|zh", "language of the report (default: the locale)", one_of("en", "zh"))
    add_own(parser, "--plain-exit", None, "exit 1 on any failure, as torchrun does")
    add_own(parser, "--keep-children", None, "spare what a failed job leaves running")
    # These are in docs/commands.md only, so that the help fits a screen.
    add_own(parser, "--training-checks", "LIST", argparse.SUPPRESS, families)
    add_own(parser, "--metrics-file", "PATH", argparse.SUPPRESS, _file_to_write)
    add_own(parser, "--linger-timeout", "S", argparse.SUPPRESS, seconds)
    add_own(parser, "--on-failure-timeout", "S", argparse.SUPPRESS, seconds)
    add_own(parser, "--causes", "FILE", argparse.SUPPRESS, path_list)


def families(text: str) -> tuple[str, ...]:
    """Of findings: `all`, `none`, or some with commas."""
    names = listing(text)
    if names in (("all",), ("none",)):
        return FINDING_FAMILIES if names == ("all",) else ()
    if wrong := [name for name in names or (text,) if name not in FINDING_FAMILIES]:
        choices = f"all, none, or some of {', '.join(FINDING_FAMILIES)}, with commas"
        raise argparse.ArgumentTypeError(f"{wrong[0]!r} is not a family of findings: give {choices}")
    return tuple(family for family in FINDING_FAMILIES if family in names)


def _file_to_write(text: str) -> str:
    """It will be replaced, which must not happen to a device, or to a script that was taken for the flag's value."""
    path = os.path.realpath(text)
    folder = os.path.dirname(path)
    if not text or text.endswith(os.sep) or (os.path.exists(text) and not os.path.isfile(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of a file: give one such as firstfault.prom")
    if text.endswith((".py", ".sh")):
        raise argparse.ArgumentTypeError(f"{text!r} looks like a script: give a name such as firstfault.prom")
    if not os.path.isdir(folder):
        raise argparse.ArgumentTypeError(f"there is no folder {folder!r}: make it first")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise argparse.ArgumentTypeError(f"cannot write in the folder {folder!r}: choose another")
    return path


def add_shutdown_timeout(parser: JobParser) -> None:
    """For the commands that do not have it from torchrun."""
    add_own(parser, "--shutdown-timeout", "S", argparse.SUPPRESS, seconds)


def policy_from(args: argparse.Namespace) -> Policy:
    return Policy() if args.shutdown_timeout is None else Policy(shutdown_timeout=args.shutdown_timeout)


def add_launching(parser: JobParser) -> None:
    add_own(parser, "--python", "PATH", "the job's interpreter")
    add_own(parser, "--restart", "WHEN", argparse.SUPPRESS, one_of("by-cause", "always"))
    add_own(parser, "--oversubscribe", None, argparse.SUPPRESS)
    add_own(parser, "--join-timeout", "S", argparse.SUPPRESS, seconds)
    add_own(parser, "--node-timeout", "S", argparse.SUPPRESS, seconds)


def allocation(size: tuple[int, int] | None) -> Allocation | None:
    """This node's place, if a scheduler has started one of several launchers here."""
    if not _among_slurm_tasks() and not (size and "JOB_COMPLETION_INDEX" in os.environ):
        return None
    from firstfault.launchers import schedulers

    return schedulers.allocation(size)


def unspanned_step(lang: Lang) -> list[str]:
    """The hint, if any, for a job that was given no size and runs on one node."""
    if not _among_slurm_tasks():
        return []
    from firstfault.launchers.slurm import how_to_span

    return [hint] if (hint := how_to_span(lang)) else []


def _among_slurm_tasks() -> bool:
    """Asked first, so that a start outside Slurm imports nothing of it."""
    return os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"


def options_from(args: argparse.Namespace) -> Options:
    values = {name: value for name in Options.__struct_fields__ if (value := getattr(args, name, None)) is not None}
    for name in ("hang_timeout", "status_every"):
        values[name] = values.get(name) or None  # 0 turns it off, to undo a variable
    values.setdefault("lang", default_lang())
    options = Options(**values)
    _refuse_blind_stops(options)
    if options.causes:  # a bad file is refused now, not found out when the job has failed
        from firstfault.catalogue import load

        load(options.causes)
    return options


def _refuse_blind_stops(options: Options) -> None:
    """`--stop-on all` means all that are checked, if any is."""
    unchecked = [family for family in options.stop_on if family not in options.training_checks]
    if unchecked and not (options.stop_on == FINDING_FAMILIES and options.training_checks):
        checked = ", ".join(options.training_checks) or "none"
        raise UsageError(
            f"--stop-on names {', '.join(unchecked)}, but --training-checks is {checked}; "
            "a job can stop only on a family that is checked"
        )
