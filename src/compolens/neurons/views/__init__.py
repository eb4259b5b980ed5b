"""One unit on its samples, for a person to check by eye."""
