"""The workers' output on its way to the console and to log files."""
