"""Runs without firstfault, to show what the machine itself can do."""

import json
import platform
from pathlib import Path

import card
import torch
import training

training.step(training.build()).item()
training.finish()
if training.rank == 0:
    versions = {"python": platform.python_version(), "torch": torch.__version__, **card.versions()}
    Path("versions.json").write_text(json.dumps(versions))
