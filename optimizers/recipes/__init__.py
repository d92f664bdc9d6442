"""Readers of other projects' configs. Each returns an ordinary nested optimizer."""
