"""Ranking, patching and listing the edges of a transformer."""
