"""Checkpoints with real processes: killed while saving, and saving together.

Each test runs a function of this file in new interpreters, through the last line.
"""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from learned_opt_base import OptState, restore, save
from learned_opt_base.objects.pytree import is_key


def run_together(function, *argument_lists):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, function.__name__, *map(str, arguments)], env=environment
        )
        for arguments in argument_lists
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


def filled(value):
    return {"small": np.full(3, value), "large": np.arange(200_000.0) + value}


def die_before_change(count):
    """Kills this process before its `count`-th rename, or first deletion after a rename."""
    changes = itertools.count(1)
    last = None

    def hook(event, _):
        nonlocal last
        if (
            event == "os.rename"
            or (event == "os.rmdir" and last != event)
            or event == "shutil.rmtree"
        ):
            last = event
            if next(changes) == count:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def die_while_writing(folder):
    """Kills this process when orbax's own threads have begun to write array data."""

    def watch():
        while not any(folder.glob("*/*-new*/ocdbt.process_0/d/*")):
            time.sleep(0.0005)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def kill_saves(root):
    """Saves in copies of `root/start`, each killed one moment later, until a save survives."""
    import orbax.checkpoint  # noqa: F401  Imported once, for all the forks.

    for moment in itertools.count():
        folder = shutil.copytree(Path(root, "start"), Path(root, f"killed-{moment:02}"))
        if (child := os.fork()) == 0:
            die_before_change(moment) if moment else die_while_writing(folder)
            save(folder / "checkpoint", filled(2.0))
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL)
        if moment and code == 0:
            return


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
@pytest.mark.parametrize("first_save", [False, True])
def test_a_killed_save_leaves_the_old_checkpoint_or_the_new(tmp_path, first_save):
    (tmp_path / "start").mkdir()
    if not first_save:
        save(tmp_path / "start" / "checkpoint", filled(1.0))
    run_together(kill_saves, [tmp_path])

    found = []
    for folder in sorted(tmp_path.glob("killed-*")):
        path = folder / "checkpoint"
        if path.exists():
            restored = restore(path, filled(0.0))
            found.append(restored["small"][0])
            np.testing.assert_equal(restored, filled(found[-1]))
        else:
            found.append(None)
        # The next save goes through, and clears away what the killed one left.
        save(path, filled(3.0))
        np.testing.assert_equal(restore(path, filled(0.0)), filled(3.0))
        assert [entry.name for entry in folder.iterdir()] == ["checkpoint"]
        assert len(list(path.iterdir())) == 2

    before = None if first_save else 1.0
    assert [value for value, _ in itertools.groupby(found[1:])] == [before, 2.0]
    assert found[0] in (before, 2.0)
    assert found.count(before) >= 3


def sharded_state(value, mesh):
    def spread(array, spec):
        sharding = NamedSharding(mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__, array.dtype)

    weights = np.arange(32, dtype=np.float32).reshape(8, 4) + value
    keys = spread(np.arange(16, dtype=np.uint32).reshape(8, 2) + value, P("x"))
    return OptState(
        params={"w": spread(weights, P("x")), "no_elements": spread(weights[:, :0], P("x"))},
        state={"keys": jax.random.wrap_key_data(keys)},
        iteration=jnp.int32(value),  # Each process has its own, as after an eager `init`.
        num_steps=spread(np.array(100, np.int32), P()),
        slots={"m": spread(weights.astype(jnp.bfloat16), P(None, "x"))},
    )


def assert_same_shards(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == e.dtype
        assert a.sharding.is_equivalent_to(e.sharding, e.ndim)
        if is_key(e):
            a, e = jax.random.key_data(a), jax.random.key_data(e)
        for a_shard, e_shard in zip(a.addressable_shards, e.addressable_shards, strict=True):
            np.testing.assert_array_equal(a_shard.data, e_shard.data)


def line_of(devices):
    return jax.make_mesh((devices,), ("x",), (AxisType.Auto,))


def be_one_of_two(root, port, index):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    mesh = line_of(4)
    template = sharded_state(0, mesh)
    assert_same_shards(restore(Path(root, "by_one"), template), sharded_state(1, mesh))

    path = Path(root, "by_two")
    save(path, sharded_state(2, mesh))
    with jax.set_mesh(mesh):
        assert_same_shards(
            restore(path, template),
            sharded_state(2, mesh).replace(iteration=jax.device_put(np.int32(2))),
        )
        save(path, sharded_state(3, mesh))

    # A mistake in one process stops both, instead of leaving the other to wait for ever.
    mistaken = index == "1"
    with pytest.raises(TypeError if mistaken else RuntimeError, match=r"is a str|in process 1"):
        save(path, "not a state" if mistaken else template)


def test_two_processes_exchange_checkpoints_with_one(tmp_path):
    save(tmp_path / "by_one", sharded_state(1, line_of(2)))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    run_together(be_one_of_two, [tmp_path, port, 0], [tmp_path, port, 1])

    assert any((tmp_path / "by_two").glob("*/ocdbt.process_1")), "each writes its own shards"
    restored = restore(tmp_path / "by_two", sharded_state(0, line_of(2)))
    assert_same_shards(restored, sharded_state(3, line_of(2)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
