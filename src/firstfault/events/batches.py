"""What the witness sees of the batches that a loader yields."""
