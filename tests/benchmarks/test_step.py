"""The step benchmark compares optimizers that do the same arithmetic."""

import jax
import numpy as np
import pytest

from benchmarks import step

CASES = step.cases()
TOLERANCES = {"BF16Adam": 0.02}  # It rounds its moments.


@pytest.mark.parametrize("name", CASES)
def test_both_sides_move_alike(name):
    params, grad = (step.gpt_tree(seed, 1, width=8, vocabulary=16) for seed in (0, 1))
    params, grad = ({"layer_0": {"up": tree["layer_0"]["up"]}} for tree in (params, grad))
    if name == "Muon":  # optax gives the other leaves to Adam with Nesterov momentum.
        del params["layer_0"]["up"]["bias"], grad["layer_0"]["up"]["bias"]
    moves = []
    for update, state in step.sides(CASES[name], params):
        end = jax.lax.scan(lambda s, _, f=update: (f(s, grad), None), state, length=4)[0]
        new = end[0] if isinstance(end, tuple) else end.params
        moves.append(np.hstack([np.ravel(x) for x in jax.tree.leaves(new)]))
    ours, theirs = moves - np.hstack([np.ravel(x) for x in jax.tree.leaves(params)])
    assert np.linalg.norm(ours - theirs) < TOLERANCES.get(name, 1e-3) * np.linalg.norm(theirs)
