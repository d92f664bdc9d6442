"""A small size of the checkpoint benchmark runs, and its sides differ as it says."""

import sys

import pytest

from benchmarks import checkpoint
from learned_opt_base import restore


def test_the_side_without_checksums_sums_nothing(tmp_path):
    state = checkpoint.random_like(checkpoint.one_matrix(0.01))
    with checkpoint.calls(checkpoint.UNCHECKED) as (write, _):
        write(tmp_path, state)
    with pytest.raises(ValueError, match="checksum"):
        restore(tmp_path, state)


def test_the_state_has_the_size_asked_for():
    assert checkpoint.size(checkpoint.adam_shapes(1000)) == pytest.approx(1e9, rel=0.02)


def test_times_every_side(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(checkpoint, "LAYERS", 1)
    checkpoint.report_time(tmp_path, megabytes=1, rounds=1)
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row.count("%") for row in rows] == [1] * 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_includes_the_restored_state(tmp_path):
    assert checkpoint.peak(checkpoint.OURS, tmp_path, checkpoint.one_matrix(16)) >= 1
