"""Many nodes. Nothing here is imported for a job on one node.

Before each attempt the launchers *meet*, in the way of their dialect, and *gather* around one of them, the *leader*.
The connections that they gather on stay open for the attempt, as a star: the *link*. A launcher comes to a gathering
only when nothing of its last attempt is running, which is what fences one attempt from the next.
"""
