"""Work that a pass can leave out without changing its result."""
