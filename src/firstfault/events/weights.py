"""What the witness reads of losses, gradients and weights."""
