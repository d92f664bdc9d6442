import jax.numpy as jnp
import numpy as np
import pytest

from optimizers import SOAPMuon
from tests.helpers import random_tree
from tests.optimizers.from_zero import from_zero


@pytest.mark.parametrize("rank", [1, 4])
def test_a_steady_gradient_gives_its_singular_vectors_and_no_rounding_noise(rank):
    u, values, vt = np.linalg.svd(random_tree(0, (6, 4)), full_matrices=False)
    u, values, vt = u[:, :rank], values[:rank], vt[:rank]
    moved = -from_zero(SOAPMuon(), jnp.stack([(u * values) @ vt] * 10))
    cosine = np.vdot(moved, u @ vt) / np.linalg.norm(moved) / rank**0.5
    assert cosine > 0.999
