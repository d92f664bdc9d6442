"""The rules of the race: the model, the budgets, the entrants and how their rates are tuned."""

import dataclasses
from collections.abc import Callable, Mapping

from learned_opt_base import Optimizer, Schedule
from optimizers import (
    SOAP,
    Adafactor,
    Adam,
    BF16Adam,
    Constant,
    GlobalNormClip,
    Grafted,
    Linear,
    Lion,
    Muon,
    ScheduleFree,
    Shampoo,
    WeightDecay,
)

BASELINE = "AdamW"
WARMUP_FRACTION = 0.1


@dataclasses.dataclass(frozen=True)
class Protocol:
    """What is the same for every entrant. `batch` counts windows of `context` bytes."""

    width: int = 256
    layers: int = 4
    context: int = 256
    batch: int = 128
    steps: int = 600
    validate_every: int = 30
    validation_batches: int = 8
    rates: int = 5
    seeds: int = 3
    activations: str = "bfloat16"

    @property
    def rate_scale(self) -> float:
        """What each `first_rate` is multiplied by: best rates fall as 1 / width."""
        return 256 / self.width


SIZES = {
    "small": Protocol(64, 2, 32, 96, steps=240, validate_every=24, activations="float32"),
    "large": Protocol(),
}


@dataclasses.dataclass(frozen=True)
class Entrant:
    """An optimizer whose peak rate is still to be chosen.

    Attributes:
        build: Makes it from the peak rate.
        first_rate: Where the search for that rate starts, at a width of 256.
        weights: The dtype of the parameters.
        short_runs: Shares of the steps that it is also run for, at the rate tuned for all of them.
    """

    build: Callable[[float], Optimizer]
    first_rate: float
    weights: str = "float32"
    short_runs: tuple[float, ...] = ()

    def optimizer(self, rate: float) -> Optimizer:
        return GlobalNormClip(self.build(rate), 1.0)


def _falling(peak: float) -> Schedule:
    return Linear(peak, warmup_fraction=WARMUP_FRACTION)


def _adam(peak: float, moment_dtype: str | None = None) -> Optimizer:
    return Adam(_falling(peak), beta2=0.95, moment_dtype=moment_dtype)


def _muon(peak: float) -> Optimizer:
    return Muon(_falling(peak), consistent_rms=0.2, fallback=_adam(peak))


def _schedule_free(peak: float) -> Optimizer:
    rate = Constant(peak, warmup_fraction=WARMUP_FRACTION)
    return ScheduleFree(_decayed(Adam(rate, beta1=0.0, beta2=0.95)))


def _decayed(opt: Optimizer) -> Optimizer:
    return WeightDecay(opt, 0.1)


ENTRANTS = {
    BASELINE: Entrant(lambda r: _decayed(_adam(r)), 4e-3),
    "BF16Adam": Entrant(lambda r: _decayed(BF16Adam(_falling(r), beta2=0.95)), 4e-3),
    "int8 Adam": Entrant(lambda r: _decayed(_adam(r, "int8")), 4e-3),
    "Pure-bfloat16 Adam": Entrant(lambda r: _decayed(_adam(r, "bfloat16")), 4e-3, "bfloat16"),
    "Adafactor": Entrant(lambda r: _decayed(Adafactor(_falling(r))), 4e-3),
    # Lion's steps are long, so its paper pairs a smaller rate with a larger decay.
    "Lion": Entrant(lambda r: WeightDecay(Lion(_falling(r)), 1.0), 5e-4),
    "Schedule-free Adam": Entrant(_schedule_free, 8e-3),
    "Muon": Entrant(lambda r: _decayed(_muon(r)), 8e-3, short_runs=(0.7, 0.5)),
    "SOAP": Entrant(lambda r: _decayed(SOAP(_falling(r))), 8e-3, short_runs=(0.7, 0.5)),
    "Shampoo": Entrant(lambda r: _decayed(Grafted(_adam(r), Shampoo(), per_leaf=True)), 8e-3),
}


def tune(final_loss: Callable[[float], float], first_rate: float, budget: int) -> float:
    """The best of `budget` rates a factor of 2 apart, in a grid that grows towards its best."""
    losses = {first_rate: final_loss(first_rate)}
    while len(losses) < budget:
        rate = _next_rate(losses)
        losses[rate] = final_loss(rate)
    return min(losses, key=losses.__getitem__)


def _next_rate(losses: Mapping[float, float]) -> float:
    """Beyond the end that has the lower loss, which is the best rate's if that is at an end."""
    lowest, highest = min(losses), max(losses)
    return highest * 2 if losses[highest] < losses[lowest] else lowest / 2
