"""Explanations as values: their tables, words and plots."""
