"""Runs a function of a test file in new interpreters."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax


def run_together(function, *argument_lists):
    """One process for each list. The arguments arrive as strings."""
    root, module = Path(__file__).parents[1], function.__module__
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(root)}
    code = f"import sys; from {module} import {function.__name__} as f; f(*sys.argv[1:])"
    processes = [
        subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], env=environment)
        for arguments in argument_lists
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def join_as_one_of_two(port, index):
    """Each process brings two devices."""
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
