"""Runs many small trainings in one job. Each gets a witness that starts afresh, and a file of that one's readings."""

import gc
import os

from _firstfault_witness import link
from _firstfault_witness.training import clock

RANK = int(os.environ.get("RANK") or os.environ["PADDLE_TRAINER_ID"])
_scenarios = []


def finds(*names):
    """The sampling findings that the training must raise, and no others."""
    return lambda scenario: _scenarios.append((scenario, names))


def run_all(only=()):
    readings, send = [], link.send

    def keep(kind, fields, passing=None):
        if kind not in ("batches", "samples", "sharing", "steps", "trouble"):
            return send(kind, fields, passing)
        return readings.append(link._encode({"type": kind, **fields}))

    link.send = keep
    gc.freeze()  # so that collecting each scenario's models is quick
    for scenario, names in _scenarios:
        if not only or scenario.__name__ in only:
            gc.collect()
            clock._forget()
            readings.clear()
            scenario()
            clock._finish()
            with open(f"{scenario.__name__}.{RANK}.readings", "w") as file:
                file.write("\n".join([" ".join(names), *readings]))
