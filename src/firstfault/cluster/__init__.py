"""How the nodes of a running job act as one, through a key-value store that the job already has.

Each node writes only its own keys: a small *state* that it repeats as a heartbeat, and larger *posts* that the state
names by version. One node, the *leader*, reads all the others, and they read it. No message is ever sent to anyone,
so nothing has to be sent again after an outage: a reader simply sees the latest state.
"""
