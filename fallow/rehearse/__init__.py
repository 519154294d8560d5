"""Replays a list of jobs against a list of nodes. All that comes of it is simulated."""
