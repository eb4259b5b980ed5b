"""Heads, neurons, channels and subspaces, and how their values are patched."""
