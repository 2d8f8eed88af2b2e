"""What one job left behind, and whether `explain` makes the right thing of it."""

import json
import shutil
from pathlib import Path

import firstfault
from firstfault.record import reading

FIXTURES = Path(__file__).parent / "fixtures"
_PARTS = {"output": "run/*/output/*.log", "dumps": "run/*/flight/*"}


class Recording:
    def __init__(self, folder):
        self.folder = folder
        self.about = json.loads((folder / "about.json").read_text())

    @classmethod
    def save(cls, folder, about, console, run, scrubber):
        shutil.rmtree(folder, ignore_errors=True)
        files = {"about.json": json.dumps(about, indent=2).encode() + b"\n", "console.log": console.encode()}
        files |= {f"run/{path.relative_to(run)}": path.read_bytes() for path in run.glob("*/**/*") if path.is_file()}
        for name, content in files.items():
            path = folder / "/".join(map(scrubber.text, name.split("/")))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(scrubber.content(content))
        return cls(folder)

    @classmethod
    def all_under(cls, folder):
        return [cls(about.parent) for about in sorted(folder.glob("*/*/about.json"))]

    @property
    def console(self):
        return (self.folder / "console.log").read_text()

    def events(self, kind):
        return [event for event in reading.load(self.folder / "run") if isinstance(event, kind)]

    def assert_explained(self):
        expected, verdict = self.about["expected"], firstfault.explain(self.folder / "run", lang="en")
        if expected["findings"] is not None:
            found = {finding.id: {"rank": finding.rank, "step": finding.step} for finding in verdict.findings}
            assert found.keys() == expected["findings"].keys(), verdict
            assert all(found[name].items() >= facts.items() for name, facts in expected["findings"].items()), found
        if expected["cause"] is None:
            assert verdict.status == "ok", verdict
            return
        cause = verdict.cause
        assert cause and expected["cause"] in (cause.id, cause.family), verdict
        assert cause.rank == expected["rank"], cause
        if expected["line"]:
            assert cause.location and cause.location.line == expected["line"], cause
        for part in expected["alone"]:
            self._assert_explained_by(part, cause.family, expected["rank"])

    def _assert_explained_by(self, part, family, rank):
        """A hang's log need not show who was absent, but it must never make us name another rank."""
        files = sorted(self.folder.glob(_PARTS[part]))
        assert files, f"the job left no {part}"
        cause = firstfault.explain(*files, lang="en").cause
        allowed = (rank, None) if (part, family) == ("output", "hang") else (rank,)
        assert cause and cause.family == family and cause.rank in allowed, f"from the {part} alone: {cause}"
