"""Trains the byte-level transformer with each optimizer, after the same search for its settings.

python benchmarks/race.py

Each finished run is saved, and the same command goes on from there.
"""

import dataclasses
import functools
import hashlib
import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import race_report
from race_protocol import (
    BASELINE,
    ENTRANTS,
    FINAL_SHARE,
    HEATS,
    SEARCH_SEED,
    SIZES,
    Entrant,
    Heat,
    Protocol,
)
from race_search import Settings, search

from learned_opt_base import Optimizer

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import byte_lm
import cli

Purpose = Literal["search", "report", "probe", "timing"]


def mean_over_chunks(f: Callable[[Any, jax.Array], Any], chunk: int) -> Callable[..., Any]:
    """`f(params, batch)`, for an `f` that is a mean over rows, computed `chunk` rows at a time."""

    def mean(params: Any, batch: jax.Array) -> Any:
        chunks = batch.reshape(-1, chunk, batch.shape[1])

        def add(total: Any, rows: jax.Array) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, f(params, rows)), None

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(f, params, chunks[0]))
        return jax.tree.map(lambda x: x / len(chunks), jax.lax.scan(add, zeros, chunks)[0])

    return mean


class Trainer:
    """Runs and times training. The gradient is compiled apart, so all entrants share it."""

    def __init__(self, protocol: Protocol, text_dir: Path):
        self.protocol = protocol
        self.text, held_out = byte_lm.load_text(text_dir)
        self.text_sha256 = hashlib.sha256(self.text.tobytes() + held_out.tobytes()).hexdigest()
        self.validation = self._batches(held_out, protocol.validation_batches, seed=0)
        model = byte_lm.Transformer(
            protocol.width, protocol.layers, jnp.dtype(protocol.activations)
        )
        loss = functools.partial(byte_lm.loss, model)
        self._init_params = jax.jit(functools.partial(byte_lm.init_params, model))
        self._loss = jax.jit(mean_over_chunks(loss, protocol.chunk))
        grad = mean_over_chunks(jax.grad(loss), protocol.chunk)
        # The chunks add up in float32, whatever the weights are.
        self._grad = jax.jit(
            lambda p, batch: optax.tree.cast_like(grad(optax.tree.cast(p, jnp.float32), batch), p)
        )
        self._init = jax.jit(lambda opt, params, steps: opt.init(params, num_steps=steps))
        self._update = jax.jit(lambda opt, state, grad: opt.update(state, grad), donate_argnums=1)
        self._eval_params = jax.jit(lambda opt, state: opt.eval_params(state))

    def run(self, entrant: Entrant, settings: Settings, steps: int, seed: int) -> dict[str, Any]:
        """The validation losses of one run, and the seconds that its steps and updates took.

        A trial of the search is validated only at its end.
        """
        params = jax.tree.map(lambda p: p.astype(entrant.weights), self._init_params(seed))
        opt = jax.device_put(entrant.optimizer(settings, self.protocol.rate_scale))
        state = self._init(opt, params, steps)
        every = steps if seed == SEARCH_SEED else self.protocol.validate_every
        curve: dict[str, Any] = {"at_step": [], "loss": []}
        seconds = update_seconds = 0.0
        for step, batch in enumerate(self._batches(self.text, steps, seed), 1):
            began = time.perf_counter()
            grad = jax.block_until_ready(self._grad(state.params, batch))
            has_grad = time.perf_counter()
            state = jax.block_until_ready(self._update(opt, state, grad))
            ended = time.perf_counter()
            seconds += ended - began
            update_seconds += ended - has_grad
            if step % every == 0 or step == steps:
                loss = self._validate(opt, state)
                curve["at_step"].append(step)
                curve["loss"].append(round(loss, 5) if math.isfinite(loss) else None)
        curve |= {"seconds": round(seconds, 3), "update_seconds": round(update_seconds, 3)}
        weights = sum(param.size for param in jax.tree.leaves(state.params))
        state_bytes = sum(slot.nbytes for slot in jax.tree.leaves(state.slots))
        return {"weights": weights, "state_bytes": state_bytes, **curve}

    def _batches(self, text: np.ndarray, count: int, seed: int) -> list[jax.Array]:
        windows = byte_lm.shuffled_windows(text, self.protocol.context, seed)
        size = self.protocol.batch
        return jax.device_put([byte_lm.batch_at(windows, step, size) for step in range(count)])

    def _validate(self, opt: Optimizer, state: Any) -> float:
        params = self._eval_params(opt, state)
        return float(np.mean([self._loss(params, batch) for batch in self.validation]))


class Results:
    """The finished runs, kept in a JSON file."""

    def __init__(self, file: Path, trainer: Trainer):
        self.file, self.trainer = file, trainer
        self.setting = dataclasses.asdict(trainer.protocol) | {
            "rounds": list(trainer.protocol.rounds),
            "device": jax.devices()[0].device_kind,
            "jax": jax.__version__,
            "training_bytes": len(trainer.text),
            "text_sha256": trainer.text_sha256,
        }
        saved: Any = json.loads(file.read_text()) if file.exists() else {"setting": self.setting}
        if saved.get("setting") != self.setting:
            raise ValueError(
                f"{file} is of another protocol, text or machine: choose another --output_dir"
            )
        self.runs: list[dict[str, Any]] = saved.get("runs", [])
        file.parent.mkdir(parents=True, exist_ok=True)

    def final_loss(
        self, heat: Heat, purpose: Purpose, settings: Settings, seed: int = SEARCH_SEED
    ) -> float:
        """That of the saved run, or of a new one. Only a run for timing keeps its seconds."""
        entrant, steps = ENTRANTS[heat.name], round(heat.share * self.trainer.protocol.steps)
        key = {
            "optimizer": heat.name,
            "steps": steps,
            "purpose": purpose,
            "seed": seed,
            "settings": settings,
        }
        run = next((run for run in self.runs if key.items() <= run.items()), None)
        if run is None:
            if purpose == "timing":
                self.trainer.run(entrant, settings, 2, seed)  # Compiles.
            run = key | self.trainer.run(entrant, settings, steps, seed)
            print(
                f"{heat.name}, {steps} steps, {purpose}, seed {seed}, {settings}: "
                f"loss {race_report.final_loss(run):.4f} in {run['seconds']:.1f} s",
                flush=True,
            )
            if purpose != "timing":
                del run["seconds"], run["update_seconds"]
            self.runs.append(run)
            self._save()
        return race_report.final_loss(run)

    def _save(self) -> None:
        runs = ",\n".join(map(json.dumps, self.runs))
        new = self.file.with_suffix(".new")
        new.write_text(f'{{"setting": {json.dumps(self.setting)}, "runs": [\n{runs}\n]}}\n')
        new.replace(self.file)


def tune(results: Results, heat: Heat) -> Settings:
    """The best settings of a heat's search, or the baseline's for an entrant without ranges."""
    if not ENTRANTS[heat.name].ranges:
        return tune(results, Heat(BASELINE, heat.share))
    loss = functools.partial(results.final_loss, heat, "search")
    return search(loss, ENTRANTS[heat.name].ranges, results.trainer.protocol.rounds)


def run_heat(results: Results, heat: Heat) -> float:
    """Tunes on one seed, and gives the best settings' mean loss on new ones."""
    settings = tune(results, heat)
    return fmean(results.final_loss(heat, "report", settings, s) for s in _new_seeds(results))


def probe(results: Results, heat: Heat) -> None:
    """Moves each of the best settings, alone, to both ends of its range."""
    settings = tune(results, heat)
    for key, span in ENTRANTS[heat.name].ranges.items():
        for end in (span.low, span.high):
            results.final_loss(heat, "probe", settings | {key: end})


def time_runs(results: Results, heats: Sequence[Heat]) -> None:
    """Runs each heat's first new seed again, and the others if it reached the baseline's loss.

    The heats take turns, so that a slow minute slows them all.
    """
    target = run_heat(results, Heat(BASELINE, 1.0))
    for turn, seed in enumerate(_new_seeds(results)):
        for heat in heats:
            if turn == 0 or run_heat(results, heat) <= target:
                results.final_loss(heat, "timing", tune(results, heat), seed)


def _new_seeds(results: Results) -> range:
    return range(SEARCH_SEED + 1, SEARCH_SEED + 1 + results.trainer.protocol.seeds)


def race(results: Results, heats: Sequence[Heat]) -> None:
    """Runs the heats and the leader's final, probes it and the baseline, and times them all."""
    for heat in heats:
        run_heat(results, heat)
    shortest = min(heat.share for heat in heats)
    leader = min(
        (heat for heat in heats if heat.share == shortest),
        key=lambda heat: results.final_loss(heat, "search", tune(results, heat)),
    )
    final = Heat(leader.name, FINAL_SHARE)
    run_heat(results, final)
    for heat in (Heat(BASELINE, 1.0), leader):
        probe(results, heat)
    time_runs(results, [*heats, final])


def main() -> None:
    parser = cli.make_parser(__doc__, "race")
    parser.add_argument(
        "--text_dir",
        type=Path,
        default=byte_lm.STANDARD_LIBRARY,
        help="a folder of .py files (default: this Python's standard library)",
    )
    parser.add_argument("--size", choices=SIZES, default="small", help="large wants a GPU")
    args = parser.parse_args()
    with cli.exit_on_bad_input():
        results = Results(args.output_dir / "race.json", Trainer(SIZES[args.size], args.text_dir))
    race(results, HEATS)
    race_report.report(results.file, args.output_dir / "race.png")


if __name__ == "__main__":
    main()
