"""Draws images/spike.png. Run it from the repository's root as `python -m docs.plot_spike`."""

import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

from examples import byte_lm
from learned_opt_base import Optimizer
from optimizers import Adam, Constant, Monitor, SkipSpikes

MODEL = byte_lm.Transformer(width=32, layers=3)
STEPS, SPIKE_STEP, SPIKE_LAYER, SPIKE_FACTOR = 400, 250, "block_1", 1000.0
ADAM = Adam(Constant(3e-3, warmup_steps=20))


def train(opt: Optimizer, batches: np.ndarray) -> dict[str, Any]:
    """The metrics after each call. One layer's gradient is multiplied on one of them."""

    def step(state: Any, batch: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
        loss, grad = jax.value_and_grad(byte_lm.loss, argnums=1)(MODEL, state.params, batch)
        factor = jnp.where(state.iteration == SPIKE_STEP, SPIKE_FACTOR, 1)
        grad[SPIKE_LAYER] = jax.tree.map(lambda g: g * factor, grad[SPIKE_LAYER])
        state = opt.update(state, grad, loss=loss)
        return state, opt.metrics(state)

    return jax.device_get(jax.lax.scan(step, opt.init(byte_lm.init_params(MODEL, 0)), batches)[1])


def main() -> None:
    windows = byte_lm.shuffled_windows(byte_lm.load_text()[0], context=32, seed=0)
    batches = np.stack([byte_lm.batch_at(windows, step, 32) for step in range(STEPS)])
    guarded = train(Monitor(SkipSpikes(ADAM), groups=1), batches)
    unguarded = train(Monitor(ADAM, groups=1), batches)
    skipped = np.flatnonzero(np.diff(guarded["spikes"], prepend=0))

    figure, (found, spared) = plt.subplots(1, 2, figsize=(10, 3.8), layout="tight")
    for layer, color in enumerate(["tab:gray", "tab:blue", "tab:green"]):
        name = f"grad_norm/block_{layer}"
        found.semilogy(guarded[name], color=color, linewidth=1, label=name)
    found.set(title="Monitor names the layer", ylabel="gradient norm")

    name = f"step_norm/{SPIKE_LAYER}"
    spared.plot(unguarded[name], color="tab:orange", linewidth=1, label="Adam")
    spared.plot(guarded[name], color="tab:blue", linewidth=1, label="SkipSpikes(Adam)")
    spared.plot(skipped, guarded[name][skipped], "kx", clip_on=False, label="skipped")
    spared.set(title="SkipSpikes keeps it training", ylabel=name, ylim=(0, None))
    for ax in (found, spared):
        ax.set_xlabel("call")
        ax.legend(frameon=False, loc="upper left")
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25)
    figure.savefig(pathlib.Path(__file__).parent / "images" / "spike.png", dpi=110)


if __name__ == "__main__":
    main()
