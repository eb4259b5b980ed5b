"""Edges: units that are read at a writer of the residual stream, and written at a reader."""
