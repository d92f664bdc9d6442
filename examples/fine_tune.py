"""Trains on the digits 0 to 4, then learns 5 to 9 from ten examples of each.

Fine-tuning has two stages: the dense layers on a frozen convolutional trunk, then the whole network
with rates that halve from each layer to the one below.

This shows the mechanics: the digits are so easy that training from scratch does slightly better.
"""

from pathlib import Path
from typing import Any

import cli
import digits
import jax
import jax.numpy as jnp
from matplotlib.figure import Figure
from tqdm import trange

from learned_opt_base import Optimizer, describe
from optimizers import Adam, Cosine, Freeze, ScaleRate

ADAM = Adam(Cosine(3e-3, warmup_fraction=0.1))
FROZEN_TRUNK = Freeze(ADAM, "(conv|norm)_./.*")
LAYER_WISE = ScaleRate(ADAM, [("hidden/.*", 1 / 2), (".*_1/.*", 1 / 4), (".*_0/.*", 1 / 8)])

Model = tuple[Any, Any]  # Parameters and batch statistics.


def train(
    stage: str, opt: Optimizer, model: Model, data: digits.Digits, test: digits.Digits, steps: int
) -> tuple[Model, list[float]]:
    """The trained model, and its test accuracy after each step."""
    state = opt.init(*model, num_steps=steps)
    curve = []
    for step in trange(steps, desc=stage, unit="step", leave=False):
        state, _ = digits.train_step(opt, state, data, step)
        curve.append(float(digits.accuracy(*opt.get_params_state(state), test)))
    print(f"{stage}: {curve[-1]:.2%} test accuracy")
    return opt.get_params_state(state), curve


def plot(frozen: list[float], layer_wise: list[float], file: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(frozen, label="frozen trunk")
    axes.plot(range(len(frozen), 2 * len(frozen)), layer_wise, label="then layer-wise rates")
    axes.set(title="Digits 5 to 9 from ten examples of each", xlabel="step", ylabel="test accuracy")
    axes.legend()
    figure.savefig(file, dpi=150)
    print(f"Plot: {file}")


def main() -> None:
    parser = cli.make_parser(__doc__, "fine_tune")
    parser.add_argument(
        "--steps", type=cli.positive_int, default=100, help="of each stage (default: %(default)s)"
    )
    args = parser.parse_args()
    with cli.exit_on_bad_input():
        args.output_dir.mkdir(parents=True, exist_ok=True)

    train_set, test_set = digits.load()
    old = train_set.take(train_set.labels < 5), test_set.take(test_set.labels < 5)
    few = jnp.concatenate([jnp.flatnonzero(train_set.labels == n)[:10] for n in range(5, 10)])
    new = train_set.take(few), test_set.take(test_set.labels >= 5)

    fresh = digits.init_model(jax.random.key(0))
    (params, batch_stats), _ = train("Pre-training", ADAM, fresh, *old, args.steps)
    new_head = jax.tree.map(jnp.zeros_like, params["head"])
    model = params | {"head": new_head}, batch_stats

    print(describe(FROZEN_TRUNK, params, args.steps))
    model, frozen = train("Frozen trunk", FROZEN_TRUNK, model, *new, args.steps)
    print(describe(LAYER_WISE, params, args.steps))
    _, layer_wise = train("Layer-wise rates", LAYER_WISE, model, *new, args.steps)
    plot(frozen, layer_wise, args.output_dir / "accuracy.png")


if __name__ == "__main__":
    main()
