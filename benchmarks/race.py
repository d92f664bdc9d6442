"""Trains the byte-level transformer with ten optimizers, each at its best rate.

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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import race_report
from race_protocol import ENTRANTS, SIZES, Entrant, Protocol, tune

from learned_opt_base import Optimizer

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import byte_lm
import cli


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
        self._loss, self._grad = jax.jit(loss), jax.jit(jax.grad(loss))
        self._init = jax.jit(lambda opt, params, steps: opt.init(params, num_steps=steps))
        self._update = jax.jit(lambda opt, state, grad: opt.update(state, grad), donate_argnums=1)
        self._eval_params = jax.jit(lambda opt, state: opt.eval_params(state))

    def warm_up(self, entrant: Entrant) -> None:
        """Compiles all that `run` needs, for every rate and length, and loads its kernels."""
        self.run(entrant, entrant.first_rate, self.protocol.validate_every, seed=0)

    def run(self, entrant: Entrant, rate: float, steps: int, seed: int) -> dict[str, Any]:
        """The validation losses of one run, and the seconds of training before each."""
        params = jax.tree.map(lambda p: p.astype(entrant.weights), self._init_params(seed))
        opt = jax.device_put(entrant.optimizer(rate))
        state = self._init(opt, params, steps)
        batches = self._batches(self.text, steps, seed)
        curve: dict[str, Any] = {"at_step": [], "seconds": [], "loss": []}
        seconds, every = 0.0, self.protocol.validate_every
        for first in range(0, steps, every):
            jax.block_until_ready((state, batches))
            began = time.perf_counter()
            for batch in batches[first : first + every]:
                state = self._update(opt, state, self._grad(state.params, batch))
            jax.block_until_ready(state)
            seconds += time.perf_counter() - began
            loss = self._validate(opt, state)
            curve["at_step"].append(min(first + every, steps))
            curve["seconds"].append(round(seconds, 4))
            curve["loss"].append(round(loss, 5) if math.isfinite(loss) else None)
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

    def final_loss(self, name: str, rate: float, steps: int, seed: int) -> float:
        """That of the saved run, or of a new one."""
        key: dict[str, Any] = {"optimizer": name, "rate": rate, "steps": steps, "seed": seed}
        run = next((run for run in self.runs if key.items() <= run.items()), None)
        if run is None:
            run = key | self.trainer.run(ENTRANTS[name], rate, steps, seed)
            self.runs.append(run)
            self._save()
            print(
                f"{name}, rate {rate:g}, {steps} steps, seed {seed}: "
                f"loss {race_report.final_loss(run):.4f} in {run['seconds'][-1]:.1f} s",
                flush=True,
            )
        return race_report.final_loss(run)

    def _save(self) -> None:
        runs = ",\n".join(map(json.dumps, self.runs))
        new = self.file.with_suffix(".new")
        new.write_text(f'{{"setting": {json.dumps(self.setting)}, "runs": [\n{runs}\n]}}\n')
        new.replace(self.file)


def race(results: Results, names: list[str]) -> None:
    """Tunes each entrant on the first seed, then runs its best rate on every seed and length."""
    protocol = results.trainer.protocol
    with ThreadPoolExecutor() as pool:
        list(pool.map(results.trainer.warm_up, (ENTRANTS[name] for name in names)))
    for name in names:
        entrant = ENTRANTS[name]
        first_seed = functools.partial(results.final_loss, name, steps=protocol.steps, seed=0)
        rate = tune(first_seed, entrant.first_rate * protocol.rate_scale, protocol.rates)
        for share in (1, *entrant.short_runs):
            for seed in range(protocol.seeds):
                results.final_loss(name, rate, round(share * protocol.steps), seed)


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
    race(results, list(ENTRANTS))
    race_report.report(results.file, args.output_dir / "race.png")


if __name__ == "__main__":
    main()
