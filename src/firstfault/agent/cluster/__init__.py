"""A run on many nodes: the leader of each attempt watches and judges for all, and the others follow."""
