"""A user's batch, read once."""
