"""The agent's end of the witness. `inject/` is what goes on the workers' PYTHONPATH, so it holds nothing else."""
