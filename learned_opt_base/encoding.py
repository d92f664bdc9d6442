"""The path by which released pickles name the encodings."""

from learned_opt_base.precision.encoding import Encoded, Int8

__all__ = ["Encoded", "Int8"]
