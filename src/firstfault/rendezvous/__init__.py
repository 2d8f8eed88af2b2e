"""How the nodes of a job find each other before each attempt, one module for each of the launchers' ways.

A launcher comes to a rendezvous only when nothing of its last attempt is running, so two attempts never overlap.
"""
