"""Estimates with their intervals, probes and verdicts."""
