"""A state to disk and back."""
