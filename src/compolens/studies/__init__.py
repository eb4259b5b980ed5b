"""One file per paper: tasks and instruments put together."""
