"""Each launcher's flags and variables, turned into the workers to start."""
