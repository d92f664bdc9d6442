"""The parameter tree: its paths, the owner of each slot, and sharding."""
