"""What many test files share."""

import json
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

DATA = pathlib.Path(__file__).parent / "data"
SHAPES = {"dense": {"kernel": (6, 4), "bias": (4,)}, "head": {"kernel": (4, 3)}}


def unoptimized_jit(function):
    """What the fixture `unoptimized` does for a file, for one program that is slow to compile."""
    options = {"xla_backend_optimization_level": 0} if os.environ["XLA_FLAGS"] else None
    return jax.jit(function, compiler_options=options)


def load_vectors(name):
    return json.loads((DATA / f"{name}.json").read_text())


def random_tree(seed, shapes=SHAPES, dtype=np.float32, leading=()):
    """Standard normal leaves. With `leading=(n,)`, a gradient for each of `n` steps."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: jnp.asarray(rng.standard_normal((*leading, *shape)).astype(dtype)),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def run(opt, params, grads, **kwargs):
    """The state after one update for each entry along the leading axis of `grads` and `kwargs`."""
    steps = len(jax.tree.leaves(grads)[0])

    def scan(params, grads, kwargs):
        state = opt.init(params, num_steps=steps)
        return jax.lax.scan(
            lambda s, x: (opt.update(s, x[0], **x[1]), None), state, (grads, kwargs)
        )

    return jax.jit(scan)(params, grads, kwargs)[0]


def run_optax(tx, params, grads):
    """The same for an optax transformation: the last parameters, and its state."""

    def step(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.jit(lambda p, g: jax.lax.scan(step, (p, tx.init(p)), g)[0])(params, grads)


def changed_paths(before, after):
    return {
        jax.tree_util.keystr(keys, simple=True, separator="/").removesuffix("/value")
        for (keys, old), new in zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after))
        if not np.array_equal(old, new)
    }


def assert_close(got, want, rtol=1e-5, atol=1e-6):
    """Two trees of one structure and equal shapes, finite and close."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want)):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape, path
        np.testing.assert_allclose(a, b, rtol, atol, equal_nan=False, err_msg=str(path))


def assert_same(got, want):
    assert_close(got, want, rtol=0, atol=0)


def state_bytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
