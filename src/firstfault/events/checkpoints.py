"""What the witness sees of saving and loading."""
