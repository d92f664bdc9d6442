"""Optimizers are pytrees, so `vmap` sweeps them and `grad` trains them.

Three ways to choose an optimizer for a short run of a small network on handwritten digits: sweep
SGD's rate, meta-learn the rate and momentum of SGDM, and meta-learn a whole update rule. All three
are then compared on new runs, over digits that meta-learning never saw.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import cli
import digits
import flax.linen as nn
import jax
import jax.numpy as jnp
from matplotlib.figure import Figure
from tqdm import trange

from learned_opt_base import Optimizer, UpdateRule
from optimizers import SGD, SGDM, Adam, Cosine, GlobalNormClip

STEPS_IN_A_RUN = 40
MODEL: Any = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(10)])
RULE: Any = nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(1, kernel_init=nn.initializers.zeros)])


class LearnedRule(UpdateRule):
    """Moves each weight as a small MLP says, given its gradient, momentum and value."""

    weights: Any = None
    learning_rate: float = 0.02

    def init_slots(self, params: Any, ctx: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, params)

    def direction(self, slots: Any, grad: Any, params: Any, ctx: Any) -> tuple[Any, Any]:
        def ask_mlp(*inputs: jax.Array) -> jax.Array:
            features = [x * jax.lax.rsqrt(jnp.mean(x**2) + 1e-8) for x in inputs]
            progress = jnp.full_like(features[0], ctx.iteration / ctx.num_steps)
            return jnp.squeeze(RULE.apply(self.weights, jnp.stack([*features, progress], -1)), -1)

        momentum = jax.tree.map(lambda m, g: 0.8 * m + g, slots, grad)
        return ctx.map_leaves(ask_mlp, grad, momentum, params), momentum


Task = tuple[Any, digits.Digits]  # A fresh model's parameters, and a batch for each step.


@jax.jit
def draw_task(data: digits.Digits, seed: int) -> Task:
    model_key, data_key = jax.random.split(jax.random.key(seed))
    examples = jax.random.randint(data_key, (STEPS_IN_A_RUN, 32), 0, len(data.labels))
    return MODEL.init(model_key, jnp.zeros(64)), data.take(examples)


def run(opt: Optimizer, task: Task) -> jax.Array:
    """Trains the task's model, and returns each batch's loss before the step that it causes."""

    def loss(params: Any, batch: digits.Digits) -> jax.Array:
        return digits.cross_entropy(MODEL.apply(params, batch.images.reshape(-1, 64)), batch.labels)

    def step(state: Any, batch: digits.Digits) -> tuple[Any, jax.Array]:
        value, grad = jax.value_and_grad(loss)(opt.get_params(state), batch)
        return opt.update(state, grad), value

    params, batches = task
    return jax.lax.scan(step, opt.init(params, num_steps=STEPS_IN_A_RUN), batches)[1]


@jax.jit
def evaluate(opt: Optimizer, tasks: Task) -> jax.Array:
    """The loss at each step, averaged over a stack of tasks."""
    return jax.vmap(lambda task: run(opt, task))(tasks).mean(axis=0)


def meta_learn(
    build: Callable[[Any], Optimizer], start: Any, data: digits.Digits, steps: int
) -> Any:
    """Descends the mean loss of a whole run of `build(theta)`, and returns the last `theta`."""
    meta_opt = GlobalNormClip(Adam(Cosine(0.03)), 1.0)

    @jax.jit
    def meta_step(state: Any, task: Task) -> Any:
        grad = jax.grad(lambda theta: run(build(theta), task).mean())(state.params)
        return meta_opt.update(state, grad)

    state = meta_opt.init(start, num_steps=steps)
    for seed in trange(steps, desc="Meta-learning", unit="run", leave=False):
        state = jax.block_until_ready(meta_step(state, draw_task(data, seed)))
    return state.params


def sgdm(theta: jax.Array) -> SGDM:
    """Any two numbers give a valid rate and momentum."""
    return SGDM(jnp.exp(theta[0]), jax.nn.sigmoid(theta[1]))


def plot(rates: jax.Array, sweep: jax.Array, curves: dict[str, jax.Array], file: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.semilogx(rates, sweep.mean(axis=1), "o-")
    left.set(title="SGD at 16 rates, in one vmap", xlabel="learning rate", ylabel="mean loss")
    for label, curve in curves.items():
        right.plot(curve, label=label)
    right.set(title="Runs on held-out digits", xlabel="step", ylabel="loss", ylim=(0, None))
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(file, dpi=150)
    print(f"Plot: {file}")


def main() -> None:
    parser = cli.make_parser(__doc__, "meta_learn")
    parser.add_argument(
        "--meta_steps", type=cli.positive_int, default=150, help="default: %(default)s"
    )
    args = parser.parse_args()
    with cli.exit_on_bad_input():
        args.output_dir.mkdir(parents=True, exist_ok=True)
    seen, unseen = digits.load()
    held_out = jax.vmap(lambda seed: draw_task(unseen, seed))(-jnp.arange(1, 17))

    # SGD gets a head start: its rate is chosen on the very runs that it is judged on.
    rates = jnp.geomspace(0.03, 3.0, 16)
    sweep = jax.vmap(lambda rate: evaluate(SGD(rate), held_out))(rates)
    best = jnp.nanargmin(sweep.mean(axis=1))

    tuned = sgdm(meta_learn(sgdm, jnp.array([-2.0, 0.0]), seen, args.meta_steps))
    untrained = RULE.init(jax.random.key(0), jnp.zeros(4))
    weights = meta_learn(lambda w: LearnedRule(weights=w), untrained, seen, args.meta_steps)

    settings = f"rate {tuned.learning_rate:.2f}, momentum {tuned.momentum:.2f}"
    curves = {
        f"Best swept SGD (rate {rates[best]:.2f})": sweep[best],
        f"Meta-learned SGDM ({settings})": evaluate(tuned, held_out),
        "Learned rule": evaluate(LearnedRule(weights=weights), held_out),
    }
    for label, curve in curves.items():
        print(f"{label}: mean held-out loss {curve.mean():.3f}")
    plot(rates, sweep, curves, args.output_dir / "comparison.png")


if __name__ == "__main__":
    main()
