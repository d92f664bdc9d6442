"""Wrote `format_2.zip`, which later releases must open: a checkpoint of `save`, and a step.

Running it again would hide a change that breaks the checkpoints that users have.
"""

import hashlib
import shutil
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import learned_opt_base

ARCHIVE = Path(__file__).with_name("format_2.zip")
NARROW = ["bool", "int4", "int8", "float8_e4m3fn", "bfloat16", "float32"]
WIDE = ["int64", "float64", "complex64", "complex128"]


def every_kind_of_array():
    values = np.arange(-3, 3).reshape(2, 3)
    noise = np.frombuffer(hashlib.shake_128(b"noise").digest(2048), np.uint32)
    return learned_opt_base.OptState(
        params={"kernel": jnp.arange(48.0).reshape(8, 6), "no_elements": jnp.zeros((0, 2))},
        state={"key": jax.random.wrap_key_data(np.uint32([1, 2]), impl="threefry2x32")},
        iteration=jnp.int32(7),
        num_steps=None,
        slots={"noise": noise} | {name: values.astype(name) for name in NARROW + WIDE},
    )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    state = every_kind_of_array()
    sharding = jax.NamedSharding(jax.make_mesh((2, 2), ("x", "y")), jax.P("x", "y"))
    state.params["kernel"] = jax.device_put(state.params["kernel"], sharding)
    with tempfile.TemporaryDirectory() as folder:
        learned_opt_base.save(Path(folder, "saved"), state)
        with learned_opt_base.CheckpointManager(Path(folder, "steps")) as manager:
            manager.save(7, state)
        for file in Path(folder).rglob("commit_success.txt"):
            file.write_bytes(b"")  # It holds the temporary folder's path.
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", folder)
