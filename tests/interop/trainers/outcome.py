"""What the programs beside this one have in common. None of them knows of firstfault."""

import hashlib
import json
import os
import sys
import time

STEPS = 40  # more than any check needs to make up its mind
MISTAKE = sys.argv[1] == "mistake"
RANK = int(os.environ.get("RANK") or os.environ["PADDLE_TRAINER_ID"])


def save(losses, rates, arrays):
    """This rank's loss and rate at each step, and a hash of its weights. The last call of a program."""
    weights = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
    with open(f"{sys.argv[1]}-{RANK}.json", "w") as file:
        json.dump({"losses": losses, "rates": rates, "weights": weights}, file)
    if "torch" in sys.modules:
        distributed = sys.modules["torch"].distributed
        distributed.barrier()
        distributed.destroy_process_group()
        time.sleep(0.3)  # under any launcher, a gloo thread that still frees its work as Python exits aborts the rank
