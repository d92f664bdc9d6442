"""Each rule in every mix of dtypes, against the same rule in float64 NumPy.

`python benchmarks/precision.py` prints the table of docs/precision.md.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import optimizers
from learned_opt_base import Optimizer, Tree
from learned_opt_base.precision import storage

DTYPES = ("float32", "bfloat16", "float16")
MIXES = tuple(itertools.product(DTYPES, DTYPES))
RATE = 1e-3


class Scenario(NamedTuple):
    """The gradient's scale up to the event, at it and after it."""

    before: float
    at: float
    after: float
    fits_float16: bool = True


# Powers of two, so that each dtype gets exactly the gradient that the reference gets.
SCENARIOS = {
    "1e-12": Scenario(2.0**-40, 2.0**-40, 2.0**-40, fits_float16=False),
    "1e-6": Scenario(2.0**-20, 2.0**-20, 2.0**-20),
    "1": Scenario(1, 1, 1),
    "1e12": Scenario(2.0**40, 2.0**40, 2.0**40, fits_float16=False),
    "spike": Scenario(1, 256, 1),
    "drop": Scenario(1, 1 / 128, 1 / 128),
}
SCALES = np.array([scenario.before for scenario in SCENARIOS.values()])

# The references take and give arrays of shape (scenario, rows, columns).
Arrays = Iterable[np.ndarray]
Directions = Iterator[np.ndarray]
ZERO = np.zeros(())


def sgd(grads: Arrays) -> Directions:
    yield from grads


def sgdm(grads: Arrays) -> Directions:
    m = ZERO
    for g in grads:
        m = 0.99 * m + g
        yield m


def rmsprop(grads: Arrays) -> Directions:
    v = ZERO
    for g in grads:
        v = 0.9 * v + 0.1 * g**2
        yield g / np.sqrt(v + 1e-30)


def adam(grads: Arrays, beta2: float = 0.999) -> Directions:
    m = v = ZERO
    for t, g in enumerate(grads, 1):
        m, v = 0.9 * m + 0.1 * g, beta2 * v + (1 - beta2) * g**2
        yield m / (1 - 0.9**t) / (np.sqrt(v / (1 - beta2**t)) + 1e-20)


def adafactor(grads: Arrays) -> Directions:
    rows = columns = m = ZERO
    for t, g in enumerate(grads, 1):
        b, s = min(0.999, 1 - t**-0.8), g**2 + 1e-30
        rows = b * rows + (1 - b) * s.mean(2, keepdims=True)
        columns = b * columns + (1 - b) * s.mean(1, keepdims=True)
        m = 0.9 * m + 0.1 * g / np.sqrt(rows * columns / rows.mean(1, keepdims=True))
        yield m


def lion(grads: Arrays) -> Directions:
    m = ZERO
    for g in grads:
        yield np.sign(0.9 * m + 0.1 * g)
        m = 0.99 * m + 0.01 * g


def muon(grads: Arrays) -> Directions:
    m = ZERO
    for g in grads:
        m = 0.95 * m + g
        x = g + 0.95 * m
        x /= np.linalg.norm(x, axis=(1, 2), keepdims=True)
        for _ in range(5):
            a = x @ x.mT
            x = 3.4445 * x + (-4.7750 * a + 2.0315 * a @ a) @ x
        yield x


def shampoo(grads: Arrays) -> Directions:
    m = statistics = ZERO
    for t, g in enumerate(grads):
        m, statistics = 0.9 * m + g, 0.99 * statistics + 0.01 * np.array([g @ g.mT, g.mT @ g])
        if t % 10 == 0:
            values, vectors = np.linalg.eigh(statistics)
            left, right = vectors * values[..., None, :] ** -0.25 @ vectors.mT
        yield left @ m @ right


def soap(grads: Arrays) -> Directions:
    m = v = statistics = ZERO
    for t, g in enumerate(grads, 1):
        statistics = 0.95 * statistics + 0.05 * np.array([g @ g.mT, g.mT @ g])
        if t == 1:
            bases = np.linalg.eigh(statistics).eigenvectors[..., ::-1]
        left, right = bases
        m, v = 0.95 * m + 0.05 * g, 0.95 * v + 0.05 * (left.mT @ g @ right) ** 2
        rotated = left.mT @ m @ right / (np.sqrt(v * (1 - 0.95**t)) + 1e-20)
        # The first gradient is diagonal in its own bases, but for rounding errors.
        yield left @ (rotated * np.eye(len(g[0])) if t == 1 else rotated) @ right.mT
        if t % 10 == 0:
            images = statistics @ bases
            order = np.argsort(-np.sum(bases * images, axis=-2))
            bases = np.linalg.qr(np.take_along_axis(images, order[..., None, :], -1)).Q
            v = np.take_along_axis(v, order[0][:, :, None], 1)
            v = np.take_along_axis(v, order[1][:, None, :], 2)


class Rule(NamedTuple):
    """An optimizer and its reference.

    Attributes:
        rates: For each scenario, the rate that makes the steps about `RATE` long.
        scenarios: Those within the optimizer's documented range.
    """

    opt: Optimizer
    reference: Callable[[Arrays], Directions]
    rates: np.ndarray = np.full(len(SCENARIOS), RATE)
    scenarios: tuple[str, ...] = tuple(SCENARIOS)


RULES = {
    "SGD": Rule(optimizers.SGD(), sgd, RATE / SCALES),
    "RMSProp": Rule(optimizers.RMSProp(epsilon=1e-30), rmsprop),
    "Shampoo": Rule(optimizers.Shampoo(epsilon=0.0), shampoo),
    "SOAP": Rule(optimizers.SOAP(epsilon=1e-20), soap),
    "BF16Adam cubed": Rule(
        optimizers.BF16Adam(beta2=0.98, epsilon=1e-20, encoding="cubed"),
        functools.partial(adam, beta2=0.98),
        scenarios=("1", "spike", "drop"),
    ),
} | {
    f"{type(rule.opt).__name__} {dtype}": rule._replace(opt=rule.opt.replace(moment_dtype=dtype))
    for rule in [
        Rule(optimizers.SGDM(momentum=0.99), sgdm, RATE / 100 / SCALES),
        Rule(optimizers.Adam(epsilon=1e-20), adam),
        Rule(optimizers.Adafactor(min_dim_size_to_factor=2), adafactor),
        Rule(optimizers.Lion(), lion),
        Rule(optimizers.Muon(mask=".*"), muon),
    ]
    for dtype in ("float32", "bfloat16", "int8")
}


class Error(NamedTuple):
    """How the movement of one matrix over one window differs from the reference's, relative to it.

    Attributes:
        along: The error in the distance covered along the reference's movement.
        total: The norm of the difference.
        rounding: A bound on the deviation of `along` that rounding the parameters explains.
        scatter: The same for the root mean square of `total`.
    """

    params: str
    grad: str
    scenario: str
    window: int
    along: float
    total: float
    rounding: float
    scatter: float


def _problem(size: int, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first parameters, the unscaled gradients, and their scale by scenario and step."""
    rng = np.random.default_rng(0)
    start = rng.integers(128, 256, (size, size)) / 128
    noisy = rng.standard_normal((size, size)) + rng.standard_normal((steps, size, size))
    event = steps // 2
    scales = [np.repeat(s[:3], [event, 1, steps - event - 1]) for s in SCENARIOS.values()]
    return start, np.round(noisy.clip(-7, 7) * 16) / 16, np.array(scales, float)


@functools.cache
def _reference_sums(reference: Callable[..., Directions], size: int, steps: int) -> np.ndarray:
    """The sum of the directions and of their magnitudes, by window and scenario."""
    _, grads, scales = _problem(size, steps)
    sums = np.zeros((2, 2, len(SCENARIOS), size, size))
    for t, d in enumerate(reference(g * s[:, None, None] for g, s in zip(grads, scales.T))):
        sums[:, 2 * t // steps] += d, np.abs(d)
    return sums


def _train(rule: Rule, size: int, steps: int) -> Tree:
    """For each mix of dtypes, the parameters at the end of each window, by scenario."""
    start, grads, scales = _problem(size, steps)

    def train(grads: jax.Array, scenario: tuple[jax.Array, ...]) -> Tree:
        rate, scales, fits_float16 = scenario
        opt = rule.opt.replace(learning_rate=rate)

        def step(state: Tree, g: jax.Array) -> tuple[Tree, None]:
            by_dtype = {dtype: g.astype(dtype) for dtype in DTYPES}
            by_dtype["float16"] = jnp.where(fits_float16, by_dtype["float16"], 0)
            return opt.update(state, [by_dtype[dtype] for _, dtype in MIXES]), None

        def window(state: Tree, grads: jax.Array) -> tuple[Tree, Tree]:
            state, _ = jax.lax.scan(step, state, grads)
            return state, state.params

        state = opt.init([jnp.asarray(start, dtype) for dtype, _ in MIXES])
        return jax.lax.scan(
            window, state, (grads * scales[:, None, None]).reshape(2, -1, size, size)
        )[1]

    train_each = jax.jit(lambda rows, grads: jax.lax.map(lambda row: train(grads, row), rows))
    fits = np.array([scenario.fits_float16 for scenario in SCENARIOS.values()])
    # A block of int8 codes is the same in a leaf of any size, so small leaves will do.
    with mock.patch.object(storage, "MIN_INT8_SIZE", size * size):
        return train_each((rule.rates, scales, fits), grads)


def measure(rule: Rule, size: int, steps: int) -> Iterator[Error]:
    """Trains square matrices for `steps`, in two windows. The event starts the second."""
    start = _problem(size, steps)[0]
    moves, paths = _reference_sums(rule.reference, size, steps) * rule.rates[:, None, None]
    for (params, grad), ends in zip(MIXES, _train(rule, size, steps)):
        for index, (name, scenario) in enumerate(SCENARIOS.items()):
            if name not in rule.scenarios or (grad == "float16" and not scenario.fits_float16):
                continue
            points = np.array([start, *np.asarray(ends[index]).astype(float)])
            for window, (old, new) in enumerate(itertools.pairwise(points)):
                wanted, path = moves[window, index], paths[window, index]
                difference, square = old - new - wanted, np.sum(wanted**2)
                # Rounding one step adds a variance of at most its length times the spacing.
                spacing = float(jnp.finfo(params).eps) * np.maximum(np.abs(old), np.abs(new))
                along = np.sum(difference * wanted) / square
                total = np.sqrt(np.sum(difference**2) / square)
                rounding = np.sqrt(np.sum(wanted**2 * spacing * path)) / square
                scatter = np.sqrt(np.sum(spacing * path) / square)
                yield Error(params, grad, name, window, along, total, rounding, scatter)


def main() -> None:
    print("| Rule, moments | " + " | ".join(f"{dtype} parameters" for dtype in DTYPES) + " |")
    print("|---" * (len(DTYPES) + 1) + "|")
    for name, rule in sorted(RULES.items()):
        errors = list(measure(rule, size=32, steps=4000))
        cells = [
            f"{max(abs(e.along) for e in errors if e.params == dtype):.2%} / "
            f"{max(e.total for e in errors if e.params == dtype):.1%}"
            for dtype in DTYPES
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
