"""Ready-made gin files, and `load`, which builds the optimizer that gin files describe."""

from gin_configs.loader.loading import load

__all__ = ["load"]
