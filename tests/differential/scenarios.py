"""Loads the jobs in cases/*.toml. Each table there is one job, and its keys are the fields of `Case`."""

from pathlib import Path

import msgspec
import tomli


class Case(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    # It becomes train.py, with prelude.py before it.
    script: str = ""
    # Bash, with prelude.sh before it. `launch`, `watch` and the module `spawning` are the side's own.
    shell: str = "launch --nproc_per_node 2 train.py"
    framework: str = "torch"

    # What happens under the stock launcher. A job that does anything else there proves nothing about ours.
    succeeds: bool = True
    files: dict[str, str] = {}  # a name, and text that the file holds
    lines: tuple[str, ...] = ()  # text that one of the job's own lines holds

    def __post_init__(self):
        if not (self.files or self.lines):
            raise ValueError(f"{self.name} must expect a file or a line")


def load():
    """A table may name several `frameworks`, and then gives a case for each."""
    for path in sorted(Path(__file__).with_name("cases").glob("*.toml")):
        for name, fields in tomli.loads(path.read_text(encoding="utf-8")).items():
            for framework in fields.pop("frameworks", ["torch"]):
                named = {"name": f"{framework}-{path.stem}-{name}", "framework": framework}
                yield msgspec.convert(fields | named, Case)
