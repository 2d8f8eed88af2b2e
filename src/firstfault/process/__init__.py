"""Starts workers, relays their output and stops them. Imports no framework and judges nothing."""
