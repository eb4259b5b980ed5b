"""Running a model on batches, under patches."""
