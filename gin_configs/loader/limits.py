"""Sizes beyond which a configuration is refused before it can exhaust the stack or the memory."""

MAX_BYTES = 2**20
MAX_DEPTH = 64

# Depth alone does not bound the work: a file or a macro that uses the next one twice doubles it.
MAX_FILES = 1_000
MAX_CALLS = 10_000
