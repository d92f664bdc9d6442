"""Draws images/schedules.png. Run it as `python docs/plot_schedules.py`."""

import pathlib

import matplotlib.pyplot as plt
import numpy as np

import optimizers

NUM_STEPS = 1000
# Each title is evaluated, so it cannot disagree with its curve.
SCHEDULES = [
    "Constant(1.0, warmup_steps=100,\ncooldown_fraction=0.2)",
    "Linear(1.0, warmup_steps=100)",
    "Linear(1.0, power=2.0,\nfinal_scale=0.1)",
    "Cosine(1.0, warmup_steps=100,\nfinal_scale=0.1)",
    "Rsqrt(1.0, warmup_steps=100,\ntimescale=100, cooldown_steps=200)",
    "Stair(1.0, steps=[400, 700],\nmults=[0.3, 0.1])",
    "Piecewise([(0, 0.2), (200, 1.0),\n(600, 0.8), (800, 0.1)])",
    "Join([Cosine(1.0, final_scale=0.3),\nLinear(0.6, warmup_steps=50)], [600])",
    "Restarts(Cosine(1.0), period=150,\ngrowth=2.0, decay=0.7)",
]


def main() -> None:
    steps = np.arange(NUM_STEPS + 1)
    figure, axes = plt.subplots(3, 3, figsize=(10, 7), sharex=True, sharey=True, layout="tight")
    for ax, expression in zip(axes.flat, SCHEDULES, strict=True):
        schedule = eval(expression, dict(vars(optimizers)))
        ax.plot(steps, schedule(steps, NUM_STEPS), linewidth=2)
        ax.set_title(expression, fontsize=9, family="monospace")
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25)
    for ax in axes[-1]:
        ax.set_xlabel("step")
    for ax in axes[:, 0]:
        ax.set_ylabel("learning rate")
    figure.savefig(pathlib.Path(__file__).parent / "images" / "schedules.png", dpi=110)


if __name__ == "__main__":
    main()
