"""`from_torch` of docs/migrating.md, on a run that PyTorch recorded."""

import jax
import numpy as np
import pytest

import optimizers as o
from learned_opt_base import get_count, set_slots
from tests.helpers import assert_close, load_vectors
from tests.test_docs import BLOCK, ROOT

RUN = jax.tree.map(
    lambda x: np.float32(x) if isinstance(x, list) else x,
    load_vectors("torch_adamw"),
    is_leaf=lambda x: isinstance(x, list) and not isinstance(x[0], dict),
)
# In PyTorch's order, which a tree's sorted keys lose.
NAMES = list(load_vectors("torch_adamw")["params"])
(GROUP,) = RUN["state_dict"]["param_groups"]
ADAMW = o.WeightDecay(
    o.Adam(GROUP["lr"], *GROUP["betas"].tolist(), GROUP["eps"]), GROUP["weight_decay"], mask=None
)


@pytest.fixture(scope="module")
def from_torch():
    page = (ROOT / "docs" / "migrating.md").read_text(encoding="utf-8")
    (code,) = (code for _, code in BLOCK.findall(page) if "def from_torch" in code)
    exec(code, names := {"set_slots": set_slots, "AdamSlots": o.AdamSlots})
    return names["from_torch"]


@pytest.mark.parametrize("frozen", [None, "0.bias"])
def test_the_next_steps_are_torchs(from_torch, frozen):
    opt = o.Freeze(ADAMW, frozen) if frozen else ADAMW
    entries = {int(place): entry for place, entry in RUN["state_dict"]["state"].items()}
    saved = {"state": {place: x for place, x in entries.items() if NAMES[place] != frozen}}
    state = from_torch(opt, RUN["params"], saved, NAMES)
    assert get_count(state) == 5
    still = {frozen: RUN["params"][frozen]} if frozen else {}
    for theirs in RUN["next_steps"]:
        state = jax.jit(opt.update)(state, theirs["grad"])
        assert_close(state.params, theirs["params"] | still, rtol=1e-6, atol=1e-7)
    assert get_count(state) == 10
