"""The parameters of real models, and trees shaped like published ones. All are shapes alone."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
from flax import nnx

TOKENS = jnp.zeros((1, 5), jnp.int32)


def specs(shapes):
    return {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in shapes.items()}


class _Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
        return x + nn.Dense(16)(nn.gelu(nn.Dense(64)(nn.LayerNorm()(x)))), None


class _Linen(nn.Module):
    is_scanned: bool

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(50, 16)(tokens) + self.param("pos_embedding", nn.zeros_init(), (1, 5, 16))
        scan = nn.scan(_Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        x, _ = (scan if self.is_scanned else _Block)(name="block")(x, None)
        return nn.Dense(50, name="head")(x)


def linen_transformer(is_scanned=False):
    return jax.eval_shape(_Linen(is_scanned).init, jax.random.key(0), TOKENS)["params"]


def nnx_transformer():
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.attention = nnx.MultiHeadAttention(4, 16, rngs=rngs)
            self.norm = nnx.LayerNorm(16, rngs=rngs)
            self.linear1 = nnx.Linear(16, 64, rngs=rngs)
            self.linear2 = nnx.Linear(64, 16, rngs=rngs)

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(50, 16, rngs=rngs)
            self.blocks = nnx.List([Block(rngs)])
            self.lm_head = nnx.Linear(16, 50, rngs=rngs)

    return jax.eval_shape(lambda: nnx.state(Model(nnx.Rngs(0)), nnx.Param))


def haiku_model():
    def forward(tokens):
        x = hk.LayerNorm(-1, True, True)(hk.Embed(50, 16)(tokens))
        x = hk.MultiHeadAttention(4, 4, w_init=jnp.zeros)(x, x, x)
        x = hk.DepthwiseConv1D(2, 3)(hk.Conv1D(8, 3)(x))
        return hk.Linear(50, name="logits")(hk.nets.MLP([64, 16])(x))

    return jax.eval_shape(hk.transform(forward).init, jax.random.key(0), TOKENS)


def equinox_model():
    def build(key):
        model = {
            "embedding": eqx.nn.Embedding(50, 16, key=key),
            "attention": eqx.nn.MultiheadAttention(4, 16, key=key),
            "mlp": eqx.nn.MLP(16, 16, 64, 1, key=key),
            "conv": eqx.nn.Conv2d(4, 8, 3, key=key),
            "mixer": eqx.nn.Conv2d(8, 8, 3, groups=8, key=key),
            "head": eqx.nn.Linear(16, 50, key=key),
        }
        return eqx.filter(model, eqx.is_array)

    return jax.eval_shape(build, jax.random.key(0))


_ENDS = {"model.embed_tokens.weight": (50, 16), "model.norm.weight": (16,)}
_ENDS |= {"lm_head.weight": (50, 16)}
_ATTENTION = {
    f"model.layers.0.self_attn.{name}_proj.weight": (outputs, 16)
    for name, outputs in zip("qkvo", (16, 4, 4, 16))
}
_MOE, _MIXER = "model.layers.0.block_sparse_moe", "backbone.layers.0.mixer"

# For each, the hidden weights and the other leaves.
PUBLISHED = {
    "llama": (
        _ATTENTION
        | {f"model.layers.0.mlp.{name}_proj.weight": (44, 16) for name in ("gate", "up")}
        | {"model.layers.0.mlp.down_proj.weight": (16, 44)},
        _ENDS | {"model.layers.0.input_layernorm.weight": (16,)},
    ),
    "llama, as Meta names it": (
        {"layers.0.attention.wq.weight": (16, 16), "layers.0.feed_forward.w1.weight": (44, 16)},
        {"tok_embeddings.weight": (50, 16), "output.weight": (50, 16), "norm.weight": (16,)},
    ),
    "mixtral": (
        _ATTENTION | {f"{_MOE}.experts.{i}.w1.weight": (44, 16) for i in range(2)},
        _ENDS | {f"{_MOE}.gate.weight": (8, 16)},
    ),
    "mamba": (
        {f"{_MIXER}.in_proj.weight": (64, 16), f"{_MIXER}.out_proj.weight": (16, 32)}
        | {f"{_MIXER}.x_proj.weight": (10, 32), f"{_MIXER}.dt_proj.weight": (32, 2)},
        {f"{_MIXER}.A_log": (32, 4), f"{_MIXER}.D": (32,), f"{_MIXER}.conv1d.weight": (32, 1, 4)}
        | {"backbone.embeddings.weight": (50, 16), "lm_head.weight": (50, 16)},
    ),
    "maxtext": (
        {"decoder.layers_0.mlp.wi_0.kernel": (16, 44), "decoder.layers_0.moe.wi_0": (4, 16, 44)},
        {"token_embedder.embedding": (50, 16), "decoder.logits_dense.kernel": (16, 50)}
        | {"decoder.layers_0.moe.gate.kernel": (16, 4), "decoder.layers_0.moe.wi_0_bias": (4, 44)},
    ),
}
