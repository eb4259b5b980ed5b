"""Checks on a training distribution."""
