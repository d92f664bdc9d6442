"""GPT-2 (Radford et al. 2019), on weights under the names that its published files give them."""

import dataclasses
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.flax import load_file

Params = dict[str, jax.Array]

CONFIG, TOKENIZER, WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"
# Attention masks that the files store as floats. They are no parameters, whatever their names.
_BUFFER = re.compile(r".*\.attn\.(masked_)?bias")
# What `GPT2` computes. A config that leaves out one of these means this value.
_VARIANT = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


@dataclasses.dataclass(frozen=True)
class GPT2:
    """The forward pass, without dropout. The fields are those of `config.json`."""

    n_layer: int
    n_head: int
    n_positions: int
    layer_norm_epsilon: float

    def logits(self, params: Params, tokens: jax.Array) -> jax.Array:
        """Those of each next token, for an array of batch and position."""
        # Some files have this prefix and some do not.
        p = {name.removeprefix("transformer."): leaf for name, leaf in params.items()}

        def norm(name: str, x: jax.Array) -> jax.Array:
            x = jax.nn.standardize(x, epsilon=self.layer_norm_epsilon)
            return x * p[f"{name}.weight"] + p[f"{name}.bias"]

        def dense(name: str, x: jax.Array) -> jax.Array:
            # Inputs come first, as in flax. PyTorch's `Linear` has them last.
            return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

        x = p["wte.weight"][tokens] + p["wpe.weight"][: tokens.shape[1]]
        for block in (f"h.{i}" for i in range(self.n_layer)):
            qkv = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
            q, k, v = jnp.unstack(qkv.reshape(*tokens.shape, 3, self.n_head, -1), axis=2)
            attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x += dense(f"{block}.attn.c_proj", attended.reshape(x.shape))
            hidden = dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
            x += dense(f"{block}.mlp.c_proj", jax.nn.gelu(hidden, approximate=True))
        return norm("ln_f", x) @ p["wte.weight"].T

    def loss(self, params: Params, windows: jax.Array) -> jax.Array:
        """The cross-entropy of each token given those before it, in nats a token."""
        logits = self.logits(params, windows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def find_file(source: str, name: str) -> Path:
    """A file of a model. `source` is a folder, or else a name on the Hugging Face hub."""
    return Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))


def load(source: str) -> tuple[GPT2, Params]:
    """The model, and its weights in float32 as one flat dict."""
    config = json.loads(find_file(source, CONFIG).read_bytes())
    for key, value in _VARIANT.items():
        if config.get(key, value) != value:
            raise ValueError(f"{source} has {key} = {config[key]!r}, and only {value!r} runs here")
    model = GPT2(**{f.name: config[f.name] for f in dataclasses.fields(GPT2) if f.name in config})
    try:
        arrays = load_file(file := find_file(source, WEIGHTS))
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged: {error}") from None
    return model, {k: x.astype(jnp.float32) for k, x in arrays.items() if not _BUFFER.fullmatch(k)}
