"""Tells people what Fallow has found, and takes their answers."""
