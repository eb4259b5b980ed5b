"""The residual stream of a transformer: what writes to it, and what reads it."""
