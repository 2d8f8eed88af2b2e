"""`--preload`: import once, and fork each worker from the process that did."""
