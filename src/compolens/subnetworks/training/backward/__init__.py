"""Getting a mask's gradient, also through activation checkpointing."""
