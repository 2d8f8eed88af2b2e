"""One run from start to exit code: when to collect, stop, restart and report."""
