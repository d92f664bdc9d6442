"""One writer at a time. `test_processes.py` has real races and kills."""

import errno
import os

import pytest

from learned_opt_base import CheckpointManager, restore, save
from learned_opt_base.checkpoint.folder import CheckpointFolder
from learned_opt_base.checkpoint.lock import locked
from tests.learned_opt_base.checkpoint.states import assert_same_bits, contents, toy_state

fcntl = pytest.importorskip("fcntl")


@pytest.mark.parametrize("first_save", [False, True])
def test_a_second_writer_is_refused_and_changes_nothing(tmp_path, first_save):
    path = tmp_path / "run"
    if not first_save:
        save(path, toy_state(1.0))
    with CheckpointFolder(path).claim():
        before = contents(tmp_path)
        with pytest.raises(BlockingIOError, match="run: another save is writing there"):
            save(path, toy_state(2.0))
        assert contents(tmp_path) == before
    save(path, toy_state(3.0))
    assert_same_bits(restore(path, toy_state()), toy_state(3.0))


def test_a_file_system_without_locks_still_takes_saves(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    save(tmp_path, toy_state(2.0))
    assert_same_bits(restore(tmp_path, toy_state()), toy_state(2.0))


def test_a_second_manager_reads_but_spares_the_step_that_is_being_written(tmp_path):
    CheckpointManager(tmp_path, background=False).save(1, toy_state(1.0))
    unfinished = tmp_path / "2.orbax-checkpoint-tmp"
    with locked(tmp_path, tmp_path), CheckpointManager(tmp_path) as second:
        unfinished.mkdir()
        assert_same_bits(second.restore(toy_state()), toy_state(1.0))
        with pytest.raises(BlockingIOError, match="another save"):
            second.save(2, toy_state(2.0))
    assert unfinished.exists()
