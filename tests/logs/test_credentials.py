"""A log's credentials are masked before any of its text is cut."""

import pytest

from firstfault import api
from firstfault.logs.excerpts import excerpt
from firstfault.logs.reader import read_paths

SECRET = "Tr0ub4dorHorse"
URL = f"postgresql://ana:{SECRET}@db.example.com:5432/runs"
TRACEBACK = 'Traceback (most recent call last):\n  File "t.py", line 1, in <module>\n    f()\n'


def shows_a_part(shown):
    return any(SECRET[at : at + 4] in repr(shown) for at in range(len(SECRET) - 3))


@pytest.mark.parametrize("length", [*range(10, 300, 7), *range(450, 490, 5)])
def test_wherever_a_cut_falls(tmp_path, length):
    padding = "x" * length
    steps = "".join(f"step {step} {padding} {URL}\n" for step in range(3))
    (log := tmp_path / "job.log").write_text(f"{steps}{TRACEBACK}RuntimeError: {padding} {URL} {'y ' * 3000}\n")

    inquiry = api.investigate([str(log)], "en")
    quote = inquiry.verdict.cause.evidence[0]
    around = excerpt([str(log)], [(quote.source, quote.line)], around=12)

    assert (quote.line, len(around[quote.source, 7])) == (7, 7)
    assert not shows_a_part((inquiry, around))


def test_a_line_that_a_terminal_wrapped_inside_the_credential(tmp_path):
    line = f"RuntimeError: no answer came (after three tries) from (the {URL}) that was named in the settings"
    assert line[:80].endswith(SECRET[:4])
    (log := tmp_path / "job.log").write_text(f"{TRACEBACK}{line[:80]}\n{line[80:]}\n")

    events = read_paths([str(log)], [])
    around = excerpt([str(log)], [(events[0].source, 4)])

    assert "ana:***@db" in repr(events)
    assert "ana:***@db" in repr(around)
    assert not shows_a_part((events, around))
