"""Under `jit` with donation, nesting leaves no temporary the size of a weight."""

import jax
import jax.numpy as jnp
import pytest

import optimizers as o

ADAMW = o.WeightDecay(o.Adam(), 0.1)
LEAN = {
    "clipped": o.GlobalNormClip(o.GradientClip(ADAMW)),
    "agc": o.AGC(o.SGDM()),
    "gates": o.SkipNonFinite(o.Accumulate(o.GlobalNormClip(ADAMW), 4)),
    "decay around a gate": o.WeightDecay(o.Accumulate(o.Adam(), 4), 0.1),
    "groups": o.Partition([("a", o.Lion()), ("b", o.ScaleRate(o.RMSProp(), [("b", 0.5)]))]),
    "frozen": o.Freeze(o.BF16Adam(), "a"),
    "average": o.ParamEMA(ADAMW),
    "adafactor": o.Adafactor(clipping_threshold=1.0, multiply_by_parameter_scale=True),
}


@pytest.mark.parametrize("name", LEAN)
def test_temporaries_are_under_two_percent(name):
    opt = LEAN[name]
    cpu = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
    params = {key: jax.ShapeDtypeStruct((2048, 2048), jnp.float32, sharding=cpu) for key in "ab"}
    state = jax.eval_shape(opt.init, params)
    compiled = jax.jit(opt.update, donate_argnums=0).lower(state, params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.02 * 2 * 4 * 2048**2
