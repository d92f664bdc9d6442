import dataclasses
import json
import math
import sys
from pathlib import Path

import jax
import pytest
from matplotlib.image import imread

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import race
import race_report
from race_protocol import ENTRANTS, SIZES, Protocol, tune

ROOT = Path(__file__).parents[2]
TOY = Protocol(8, 1, 8, 8, steps=10, validate_every=5, validation_batches=1, rates=3, seeds=2)


def test_a_toy_race_runs_resumes_and_is_reported(tmp_path, capsys, monkeypatch):
    file, names = tmp_path / "race.json", ["AdamW", "Muon"]
    trainer = race.Trainer(TOY, Path(json.__file__).parent)
    race.race(race.Results(file, trainer), names)
    race_report.report(file, tmp_path / "race.png")
    assert "| Muon | 7 (70%) |" in capsys.readouterr().out
    assert imread(tmp_path / "race.png").std() > 0

    standings = race_report.Standings(file)
    assert [len(grid) for grid in standings.grids.values()] == [3, 3]
    assert [curve.steps[-1] for curve in standings.short] == [7, 5]
    for curve in standings.full.values():
        assert curve.loss[-1] < curve.loss[0]
        assert curve.losses[0, -1] != curve.losses[1, -1]

    finished = file.read_text()
    race.race(race.Results(file, trainer), names)
    assert (file.read_text(), capsys.readouterr().out) == (finished, "")

    monkeypatch.setattr(trainer, "protocol", dataclasses.replace(TOY, steps=20))
    with pytest.raises(ValueError, match="another protocol"):
        race.Results(file, trainer)
    assert file.read_text() == finished


@pytest.mark.parametrize("entrant", ENTRANTS.values(), ids=ENTRANTS)
def test_every_entrant_takes_a_step_at_the_rate_it_is_given(entrant):
    opt = entrant.optimizer(0.125)
    assert opt.learning_rates()[0].peak == 0.125
    params = {"kernel": jax.ShapeDtypeStruct((64, 64), entrant.weights)}
    state = jax.eval_shape(lambda p: opt.update(opt.init(p, num_steps=10), p), params)
    assert state.params["kernel"].dtype == entrant.weights


@pytest.mark.parametrize("best", [0.25, 0.5, 1.0, 2.0])
def test_the_grid_grows_around_the_best_rate(best):
    tried = []

    def loss(rate):
        tried.append(rate)
        return math.log(rate / best) ** 2

    assert tune(loss, 1.0, budget=5) == best
    assert len(set(tried)) == 5
    assert min(tried) < best < max(tried)


def test_the_search_backs_away_from_rates_that_diverge():
    assert tune(lambda rate: math.inf if rate > 0.3 else 1 / rate, 1.0, budget=5) == 0.25


def test_the_time_to_a_loss_is_read_from_the_mean_curve():
    run = {"optimizer": "", "rate": 1, "at_step": [10, 20, 30], "seconds": [1, 2, 4]}
    curve = race_report.Curve([run | {"loss": [5, 4, 2]}, run | {"loss": [3, 2, 0]}])
    assert curve.reaches(2.5) == (22.5, 2.5)
    assert curve.reaches(1) == (30, 4)
    assert curve.reaches(0.9) is None


def test_the_manual_shows_the_saved_race():
    standings = race_report.Standings(ROOT / "benchmarks/results/race.json")
    page = (ROOT / "docs/race.md").read_text(encoding="utf-8")
    assert [table for table in standings.tables() if table not in page] == []
    protocol = SIZES["small"]
    assert dataclasses.asdict(protocol).items() <= standings.setting.items()
    assert list(standings.full) == list(ENTRANTS)
    for name, curve in standings.full.items():
        grid = standings.grids[name]
        assert (len(grid), len(curve.runs)) == (protocol.rates, protocol.seeds)
        assert min(grid) < curve.rate < max(grid)
