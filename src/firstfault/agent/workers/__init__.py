"""The ways in which a job's ranks come to run: launched by us, by a watched command, or by `spawn`."""
