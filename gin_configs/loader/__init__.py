"""The steps of `gin_configs.load`. Start reading at `loading.py`."""
