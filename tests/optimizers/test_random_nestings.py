"""Random nestings on random trees keep the contract, stay finite and resume exactly."""

import re
from typing import NamedTuple
from unittest import mock

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from hypothesis import strategies as st

import optimizers as o
from learned_opt_base import Optimizer, StatelessState
from learned_opt_base.precision import storage
from learned_opt_base.testing import check_optimizer
from tests.helpers import assert_same

pytestmark = pytest.mark.usefixtures("unoptimized")

STEPS = 8
FLOATS = ["float32", "bfloat16", "float16"]
SHAPES = [(), (1,), (5,), (0, 3), (3, 1), (4, 3), (2, 3, 4)]
# This leaf is never frozen, so something always trains. It is just large enough for int8 here.
ANCHOR, ANCHOR_SHAPE = "kernel", (2, 8, 8)


class OwnUpdate(Optimizer):
    def init(self, params, model_state=None, num_steps=None, key=None, **kwargs):
        return StatelessState(params, model_state)

    def update(self, opt_state, grad, model_state=None, key=None, **kwargs):
        return opt_state.replace(
            params=jax.tree.map(lambda p, g: p - 0.01 * g, opt_state.params, grad)
        )


rates = st.sampled_from(
    [
        0.01,
        o.Cosine(0.01, warmup_fraction=1e-3),
        o.Rsqrt(0.01),
        o.Linear(0.01, final_scale=0.1),
        o.Restarts(o.Join([o.Piecewise([(0, 0.001), (2, 0.01)]), o.Cosine(0.01)], [2]), 3, 2.0),
    ]
)
moment_dtypes = st.sampled_from([None, "bfloat16", "int8"])
rules = st.one_of(
    *(
        st.builds(cls, rates, moment_dtype=moment_dtypes)
        for cls in (o.Adam, o.SGDM, o.Lion, o.Muon, o.NorMuon, o.SOAPMuon)
    ),
    st.builds(o.Adafactor, rates, st.just(2), moment_dtype=moment_dtypes),
    st.builds(o.AdEMAMix, rates, warmup_steps=st.just(3), moment_dtype=moment_dtypes),
    st.builds(
        o.BF16Adam, rates, nesterov=st.booleans(), encoding=st.sampled_from(["stochastic", "cubed"])
    ),
    *(st.builds(cls, rates) for cls in (o.SGD, o.RMSProp)),
    *(
        st.builds(cls, rates, precondition_every=st.just(2), block_size=st.sampled_from([None, 4]))
        for cls in (o.Shampoo, o.SOAP)
    ),
    st.sampled_from([OwnUpdate(), o.OptaxOptimizer(optax.adam(0.01))]),
)
leaves = st.builds(
    jax.ShapeDtypeStruct, st.sampled_from(SHAPES), st.sampled_from([*FLOATS, "int32"])
)
containers = st.sampled_from(
    [
        lambda a, b: {"dense": {"bias": a, "kernel": b}},
        lambda a, b: [a, None, b],
        lambda a, b: (a, {"embed": [b]}),
    ]
)
WRAPPERS = [
    o.GradientClip,
    o.GlobalNormClip,
    o.PerExampleClip,
    o.AGC,
    o.Grafted,
    o.WeightDecay,
    o.Hyperball,
    o.Freeze,
    o.ScaleRate,
    o.Partition,
    o.Stacked,
    o.Accumulate,
    o.SkipNonFinite,
    o.SkipSpikes,
    o.LossScale,
    o.Monitor,
    o.ParamEMA,
    o.ScheduleFree,
]


class Case(NamedTuple):
    opt: Optimizer
    specs: dict
    per_example: bool


def with_examples_outside(wrappers):
    """Moves `PerExampleClip` outside the wrappers that take one gradient only."""
    if o.PerExampleClip not in wrappers:
        return wrappers
    bound = (o.PerExampleClip, o.Accumulate, o.GlobalNormClip, o.Grafted)
    place = max(index for index, cls in enumerate(wrappers) if cls in bound)
    others = [cls for cls in wrappers if cls is not o.PerExampleClip]
    return [*others[:place], o.PerExampleClip, *others[place:]]


@st.composite
def cases(draw, depths):
    anchor = jax.ShapeDtypeStruct(ANCHOR_SHAPE, draw(st.sampled_from(FLOATS)))
    specs = {ANCHOR: anchor, "rest": draw(containers)(draw(leaves), draw(leaves))}
    shapes = {
        re.escape(jax.tree_util.keystr(keys, simple=True, separator="/")): spec.shape
        for keys, spec in jax.tree.leaves_with_path(specs)
    }
    any_path = st.sampled_from(list(shapes))
    other_path = st.sampled_from([path for path in shapes if path != ANCHOR])
    opt, per_example = draw(rules), False
    for cls in with_examples_outside(draw(st.permutations(WRAPPERS))[: draw(depths)]):
        has_rate = not isinstance(opt, OwnUpdate) and None not in opt.learning_rates()
        match cls:
            case o.Hyperball:
                opt = cls(opt) if has_rate else opt
            case o.Grafted:
                opt = cls(*draw(st.permutations([opt, draw(rules)])), per_leaf=draw(st.booleans()))
            case o.WeightDecay:
                modes = ["decoupled"] * has_rate + ["independent", "l2"]
                mode = draw(st.sampled_from(modes))
                opt = cls(opt, 1e-3, mode=mode, cautious=mode != "l2" and draw(st.booleans()))
            case o.Freeze:
                opt = cls(opt, draw(other_path))
            case o.ScaleRate:
                opt = cls(opt, [(draw(any_path), draw(st.sampled_from([0.5, o.Cosine(2.0)])))])
            case o.Partition:
                other = draw(rules | st.none())
                other = o.PerExampleClip(other) if other and per_example else other
                opt = cls([(draw(other_path), other), (".*", opt)])
            case o.Stacked:
                opt = cls(opt, draw(st.sampled_from([p for p in shapes if shapes[p]])))
            case o.Accumulate:
                opt = cls(opt, draw(st.integers(2, 3)))
            case o.SkipSpikes:
                opt = cls(opt, window=4)
            case o.LossScale:
                opt = cls(opt, initial=2.0, growth_interval=draw(st.sampled_from([7, 10**6])))
            case o.Monitor:
                opt = cls(opt, draw(st.sampled_from([None, 1])), every=draw(st.integers(1, 2)))
            case o.ParamEMA:
                opt = cls(opt, debias=draw(st.booleans()))
            case _:
                opt = cls(opt)
        per_example |= cls is o.PerExampleClip
    return Case(opt, specs, per_example)


def check(case, seed):
    opt, specs, per_example = case
    check_optimizer(opt, specs)

    rng = np.random.default_rng(seed)
    params = jax.tree.map(lambda s: rng.standard_normal(s.shape).astype(s.dtype), specs)
    grad_dtypes = jax.tree.map(lambda _: jnp.dtype(rng.choice(FLOATS)), specs)
    dtypes = [spec.dtype for spec in jax.tree.leaves(specs)] + jax.tree.leaves(grad_dtypes)
    scales = [0, 1e-30, 1e-12, 1, 1, 100 if jnp.float16 in dtypes else 1e12]

    def gradient(spec, dtype):
        shape = (3,) * per_example + spec.shape
        return np.array(rng.choice(scales) * rng.standard_normal(shape)).astype(dtype)

    grads = [jax.tree.map(gradient, specs, grad_dtypes) for _ in range(STEPS)]
    update = jax.jit(opt.update)
    states = [opt.init(params, num_steps=1000)]
    for grad in grads:
        states.append(update(states[-1], grad))
    for path, leaf in jax.tree.leaves_with_path((states, opt.eval_params(states[-1]))):
        assert np.isfinite(np.asarray(leaf, np.float64)).all(), path

    stop = rng.integers(1, STEPS)
    template = opt.init(jax.tree.map(np.zeros_like, params), num_steps=1)
    resumed = serialization.from_bytes(template, serialization.to_bytes(states[stop]))
    for grad in grads[stop:]:
        resumed = update(resumed, grad)
    assert_same(resumed, states[-1])


@pytest.mark.filterwarnings("ignore:The pattern", "ignore:.* stands outside a LossScale")
@pytest.mark.parametrize(
    ("depths", "examples"),
    [(st.integers(2, 6), 6), (st.just(len(WRAPPERS)), 2)],
    ids=["few", "all"],
)
def test_nesting_of_wrappers(depths, examples):
    # An example takes seconds to compile, so a failure is reported without shrinking.
    @hypothesis.settings(max_examples=examples, phases=[hypothesis.Phase.generate])
    @hypothesis.given(cases(depths), st.integers(0, 2**32))
    def run(case, seed):
        check(case, seed)

    with mock.patch.object(storage, "MIN_INT8_SIZE", np.prod(ANCHOR_SHAPE)):
        run()
