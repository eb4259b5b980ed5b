"""Parsed sentences, and their alignment with tokens."""
