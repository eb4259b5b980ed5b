"""The path test: whether some units act through others."""
