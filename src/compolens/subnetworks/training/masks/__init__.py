"""The masks while they train: on single weights, or on whole units."""
