"""What came of a job on one side, and how that falls short of the case or of the other side."""

import re
from collections import defaultdict
from dataclasses import dataclass

# A launcher may put a prefix before the tag. It indents the lines that it only quotes in a report.
_OWN_LINE = re.compile(r"^(?![ \t]|firstfault:).*?\b(job\d+): .*$", re.M)
# Files that a launcher keeps for itself. Paddle's dumps of the environment hold secrets, so ours are not the same.
_LAUNCHERS_FILE = re.compile(r"\.firstfault/|__pycache__/|(^|/)(envlog\.\d+|backup_env\.\d+\.json|default\.\w+\.log)$")
# These hold the frameworks' own messages too, with times and pids, so they are compared as output is.
_LOG = re.compile(r"(^|/)(workerlog\.\d+|serverlog\.\d+|std(out|err)\.log)$")
_RANDOM_FOLDER = re.compile(r"[^/]+(?=/attempt_\d+/)")
_GLOO_ABORT = "terminate called without an active exception"


@dataclass(frozen=True)
class Outcome:
    ending: str
    files: dict[str, bytes]
    console: dict[str, str]

    @property
    def outputs(self):
        logs = {name: data.decode(errors="replace") for name, data in self.files.items() if _LOG.search(name)}
        return self.console | logs

    def report(self):
        return "".join(f"\n--- end of {name}\n{text[-2500:]}" for name, text in self.outputs.items() if text)


def read_files(folder):
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {
        _RANDOM_FOLDER.sub("run", name): path.read_bytes()
        for name, path in paths.items()
        if not _LAUNCHERS_FILE.search(name)
    }


def own_lines(text):
    """In order, by the rank that wrote them. The order between ranks is chance."""
    found = defaultdict(list)
    for line in _OWN_LINE.finditer(text):
        found[line[1]].append(line[0])
    return found


def met_gloos_race(case, outcome):
    """Whether a job that did all its work then aborted at exit, as one Gloo job in twenty does under torchrun."""
    aborted = case.succeeds and outcome.ending == "failed" and _GLOO_ABORT in outcome.console["stderr"]
    return aborted and '"gloo"' in case.script and not list(_undone(case, outcome))


def surprises(case, stock):
    """How the stock run is not what the case expects."""
    if stock.ending != ("succeeded" if case.succeeds else "failed"):
        yield f"the job {stock.ending}"
    yield from _undone(case, stock)


def _undone(case, outcome):
    for name, text in case.files.items():
        if name not in outcome.files:
            yield f"there is no {name}, only {sorted(outcome.files)}"
        elif text.encode() not in outcome.files[name]:
            yield f"{name} lacks {text!r}, and holds {_brief(outcome.files[name])}"
    written = "\n".join(line[0] for text in outcome.outputs.values() for line in _OWN_LINE.finditer(text))
    yield from (f"no line has {text!r}" for text in case.lines if text not in written)


def differences(stock, ours):
    """How the job fared otherwise under ours. One that fails may get further there, and so complete more."""
    succeeded = stock.ending == "succeeded"
    if ours.ending != stock.ending:
        yield f"the job {ours.ending}, and under the stock launcher it {stock.ending}"
    for name, data in stock.files.items():
        if name not in ours.files:
            yield f"{name} is missing"
        elif ours.files[name] != data and not _LOG.search(name):
            yield f"{name} holds {_brief(ours.files[name])}, not {_brief(data)}"
    if succeeded:
        yield from (f"{name} is extra" for name in sorted(ours.files.keys() - stock.files.keys()))
    for name, text in stock.outputs.items():
        lines = own_lines(ours.outputs.get(name, ""))
        for writer, wanted in own_lines(text).items():
            if problem := _line_difference(wanted, lines[writer], repeats_count=succeeded):
                yield f"{name} {problem}"


def _line_difference(wanted, found, repeats_count):
    """After a failure Paddle's launcher prints the end of a log again, so repeats do not count then."""
    known = set(wanted)
    if lost := known - set(found):
        return f"lacks {len(lost)} line(s), the first of them {next(line for line in wanted if line in lost)[:200]!r}"
    found = [line for line in found if line in known]
    if not repeats_count:
        wanted, found = list(dict.fromkeys(wanted)), list(dict.fromkeys(found))
    return None if found == wanted else f"has lines such as {wanted[0][:200]!r} in another order or number"


def _brief(data):
    return repr(data) if len(data) <= 600 else f"{len(data)} bytes that end in {data[-40:]!r}"
