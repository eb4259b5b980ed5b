"""Readers of the files in which images are annotated."""
