"""What the programs beside this one have in common. None of them knows of firstfault."""

import hashlib
import json
import os
import sys

STEPS = 40  # more than any check needs to make up its mind
MISTAKE = sys.argv[1] == "mistake"
RANK = int(os.environ.get("RANK") or os.environ["PADDLE_TRAINER_ID"])


def save(losses, rates, arrays):
    """This rank's loss and rate at each step, and a hash of its weights."""
    weights = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
    with open(f"{sys.argv[1]}-{RANK}.json", "w") as file:
        json.dump({"losses": losses, "rates": rates, "weights": weights}, file)
