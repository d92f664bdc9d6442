"""Prints the tables of a finished race, and draws its picture.

python benchmarks/race_report.py benchmarks/results/race.json docs/images/race.png
"""

import argparse
import dataclasses
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from race_protocol import BASELINE

Run = dict[str, Any]


def final_loss(run: Run) -> float:
    """Infinite for a run that diverged."""
    return math.inf if run["loss"][-1] is None else run["loss"][-1]


@dataclasses.dataclass
class Curve:
    """One optimizer's runs of one length at its best rate, a run for each seed."""

    runs: list[Run]

    def __post_init__(self) -> None:
        self.name, self.rate = self.runs[0]["optimizer"], self.runs[0]["rate"]
        self.steps = np.array(self.runs[0]["at_step"])
        self.seconds = np.median([run["seconds"] for run in self.runs], axis=0)
        self.losses = np.array([run["loss"] for run in self.runs], float)
        self.loss = self.losses.mean(axis=0)

    def reaches(self, target: float) -> tuple[float, float] | None:
        """The step and second at which the mean loss first falls to `target`, interpolated."""
        below = np.flatnonzero(self.loss <= target)
        if not below.size:
            return None
        pair = [below[0], max(below[0] - 1, 0)]
        step, second = (
            np.interp(target, self.loss[pair], x[pair]) for x in (self.steps, self.seconds)
        )
        return float(step), float(second)

    def show_final_loss(self) -> str:
        return f"{self.loss[-1]:.4f} ± {np.ptp(self.losses[:, -1]) / 2:.4f}"


class Standings:
    """A race's curves: `full` and `short`, and in `grids` the first seed's loss at each rate."""

    def __init__(self, file: Path):
        saved = json.loads(file.read_text())
        self.setting, runs = saved["setting"], saved["runs"]
        steps = self.setting["steps"]
        self.grids: dict[str, dict[float, float]] = {}
        for run in runs:
            if run["steps"] == steps and run["seed"] == 0:
                self.grids.setdefault(run["optimizer"], {})[run["rate"]] = final_loss(run)
        groups: dict[tuple[str, int], list[Run]] = {}
        for run in runs:
            grid = self.grids[run["optimizer"]]
            if run["rate"] == min(grid, key=grid.__getitem__):
                groups.setdefault((run["optimizer"], run["steps"]), []).append(run)
        self.full = {name: Curve(group) for (name, n), group in groups.items() if n == steps}
        self.short = [Curve(group) for (_, n), group in groups.items() if n != steps]
        self.target = self.full[BASELINE].loss[-1]

    def tables(self) -> list[str]:
        """In Markdown: the full runs, the short ones, and the search for the rates."""
        ranked = sorted(self.full.values(), key=lambda curve: curve.loss[-1])
        loss, reach = ["Final loss", f"Against {BASELINE}"], f"to {BASELINE}'s loss"
        full = ["Optimizer", *loss, f"Steps {reach}", f"Seconds {reach}", "ms a step"]
        return [
            _table([*full, "State, bytes a weight"], map(self._full_row, ranked)),
            _table(["Optimizer", "Steps", *loss, "Seconds"], map(self._short_row, self.short)),
            _table(["Optimizer", "Peak rate: final loss"], map(self._grid_row, ranked)),
        ]

    def _loss_cells(self, curve: Curve) -> list[str]:
        return [curve.show_final_loss(), f"{curve.loss[-1] / self.target - 1:+.1%}"]

    def _full_row(self, curve: Curve) -> list[str]:
        reached = curve.reaches(self.target)
        return [
            curve.name,
            *self._loss_cells(curve),
            *([f"{reached[0]:.0f}", f"{reached[1]:.1f}"] if reached else ["not reached"] * 2),
            f"{1000 * curve.seconds[-1] / curve.steps[-1]:.1f}",
            f"{curve.runs[0]['state_bytes'] / curve.runs[0]['weights']:.1f}",
        ]

    def _short_row(self, curve: Curve) -> list[str]:
        steps = f"{curve.steps[-1]} ({curve.steps[-1] / self.setting['steps']:.0%})"
        return [curve.name, steps, *self._loss_cells(curve), f"{curve.seconds[-1]:.1f}"]

    def _grid_row(self, curve: Curve) -> list[str]:
        cells = (
            f"**{rate:g}: {loss:.3f}**" if rate == curve.rate else f"{rate:g}: {loss:.3f}"
            for rate, loss in sorted(self.grids[curve.name].items())
        )
        return [curve.name, ", ".join(cells)]

    def figure(self) -> Figure:
        figure = Figure(figsize=(11, 4.6), layout="constrained")
        by_step, by_second = figure.subplots(1, 2, sharey=True)
        colors = {name: f"C{index}" for index, name in enumerate(self.full)}
        for axes, x in ((by_step, "steps"), (by_second, "seconds")):
            for name, curve in self.full.items():
                axes.plot(getattr(curve, x), curve.loss, color=colors[name], label=name)
            for curve in self.short:
                axes.plot(getattr(curve, x)[-1], curve.loss[-1], "o", color=colors[curve.name])
            axes.plot([], [], "o", color="gray", label="end of a shorter run")
            axes.axhline(self.target, color="k", ls=":", lw=1, label=f"{BASELINE}'s final loss")
            axes.grid(alpha=0.25)
        best = np.nanmin([curve.loss[-1] for curve in self.full.values()])
        by_step.set(xlabel="steps", ylabel="validation loss, nats a byte")
        by_step.set(ylim=(0.97 * best, 1.5 * self.target))
        by_second.set(xlabel=f"seconds of training on {self.setting['device']}")
        figure.legend(
            handles=by_step.get_legend_handles_labels()[0], loc="outside right upper", frameon=False
        )
        return figure


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def report(results: Path, picture: Path) -> None:
    standings = Standings(results)
    print(*standings.tables(), sep="\n\n")
    standings.figure().savefig(picture, dpi=130)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the race.json to read")
    parser.add_argument("picture", type=Path, help="the image to write")
    report(**vars(parser.parse_args()))
