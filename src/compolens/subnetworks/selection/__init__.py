"""Which units a search or a ranking is over, and what they are called."""
