"""`CheckpointManager`: orbax's manager, with this library's checks."""

import contextlib
import operator
import os
import threading
from pathlib import Path
from typing import Any, Self, SupportsIndex

import jax

from learned_opt_base.checkpoint.locations import finished_steps, is_url, locate
from learned_opt_base.checkpoint.lock import locked
from learned_opt_base.checkpoint.manifest import (
    MANIFEST,
    STEP_ARRAYS,
    STEP_MANIFEST_FOLDER,
    DamagedCheckpointError,
    damaged,
    find_manifest,
)
from learned_opt_base.checkpoint.processes import all_processes_or_none
from learned_opt_base.checkpoint.restoring import State, restore_from
from learned_opt_base.checkpoint.writing import array_writer, contents_of


class CheckpointManager:
    """Keeps the latest checkpoints of a run, one folder a step, and writes them in the background.

    Use it in a `with` block or call `wait`, to learn whether the last save failed. Under
    `jax.distributed`, every process makes the same calls. Until its first `save`, a manager changes
    nothing on disk.

    Args:
        directory: a local folder, or any URL that orbax takes.
        keep: how many of the latest steps to keep, or None for all.
        background: whether `save` returns as soon as the state is copied to the host.
    """

    def __init__(
        self, directory: str | os.PathLike[str], keep: int | None = 3, background: bool = True
    ):
        if keep is not None and _whole_number("keep", keep) < 1:
            raise ValueError(f"keep must be at least 1, or None to keep every step, not {keep}.")
        if not isinstance(background, bool):
            raise TypeError(f"background must be True or False, not {background!r}.")
        self._directory, self._keep, self._background = locate(directory), keep, background
        if find_manifest(self._directory) is not None:
            raise FileExistsError(
                f"{self._directory} is one checkpoint, not a folder of steps. Read it with "
                "restore(path, template), and give the manager another directory."
            )
        self._orbax: Any = None
        self._finishing: threading.Thread | None = None
        self._damaged_steps: set[int] = set()

    def save(self, step: SupportsIndex, state: Any) -> None:
        """Writes `state` as `step`, once the last save is done. It may be donated on return.

        Raises:
            ValueError: `step` or a later one is saved already. One that this manager's `restore`
                found damaged does not count, and is deleted.
            BlockingIOError: another manager is writing to the directory.
        """
        import orbax.checkpoint as ocp

        step = _whole_number("step", step)
        if step < 0:
            raise ValueError(f"step must be 0 or more, not {step}.")
        self.wait()
        contents = contents_of(state, self._directory)
        items = {
            STEP_ARRAYS: contents.arrays,
            STEP_MANIFEST_FOLDER: ocp.args.JsonSave(contents.manifest.to_json()),
        }
        with contextlib.ExitStack() as claim:
            with all_processes_or_none(self._directory):
                if jax.process_index() == 0 and not is_url(self._directory):
                    claim.enter_context(locked(Path(self._directory), self._directory))
                replaced = self._steps_replaced_by(step)
                if self._orbax is not None:
                    self._orbax.reload()
            if self._orbax is None:
                self._orbax = self._open_orbax()
            for old_step in replaced:
                self._orbax.delete(old_step)
                self._damaged_steps.remove(old_step)
            self._orbax.save(step, args=ocp.args.Composite(**items), force=True)
            if self._background:
                self._finishing = threading.Thread(target=self._finish, args=[claim.pop_all()])
                self._finishing.start()
                # At exit Python shuts the thread pools that orbax writes with, before it joins
                # threads or runs `atexit`. Only this hook, which those pools use too, is earlier.
                threading._register_atexit(self._finishing.join)  # type: ignore[attr-defined]

    def restore(self, template: State, step: SupportsIndex | None = None) -> State:
        """Reads `step`, or the latest one, as the function `restore` does.

        Raises:
            FileNotFoundError: there is no such step.
            ValueError: as for `restore`. A damaged step is never passed over: the error names it,
                and the earlier ones.
        """
        self.wait()
        with all_processes_or_none(self._directory):
            steps = finished_steps(self._directory)
            step = max(steps, default=None) if step is None else _whole_number("step", step)
            if step is None or step not in steps:
                what = "no step" if step is None else f"no step {step}"
                others = f" It has {_listed(list(steps))}." if steps else ""
                raise FileNotFoundError(f"There is {what} in {self._directory}.{others}")
        try:
            with all_processes_or_none(steps[step]):
                if find_manifest(steps[step]) is None:
                    raise damaged(steps[step], f"{MANIFEST} is missing")
            return restore_from(steps[step], template)
        except DamagedCheckpointError as error:
            self._damaged_steps.add(step)
            earlier = [other for other in steps if other < step]
            advice = "There is no earlier step."
            if earlier:
                advice = f"Earlier: {_listed(earlier)}. Try restore(template, step={earlier[-1]})."
            raise DamagedCheckpointError(f"Cannot restore step {step}. {error} {advice}") from error

    def latest_step(self) -> int | None:
        """The step that `restore` would read, or None. One that this manager is writing counts."""
        if self._finishing is not None and self._finishing.is_alive():
            return self._orbax.latest_step()
        return max(finished_steps(self._directory), default=None)

    def wait(self) -> None:
        """Returns when the last save is written. If it failed, this raises its error."""
        if self._finishing is not None:
            self._finishing.join()
            self._finishing = None
            self._orbax.wait_until_finished()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.wait()
        finally:
            if self._orbax is not None:
                self._orbax.close()
                self._orbax = None

    def _open_orbax(self) -> Any:
        """Called under the lock, since orbax takes any unfinished step for a killed save's."""
        import orbax.checkpoint as ocp

        handlers = {
            STEP_ARRAYS: array_writer(self._directory),
            STEP_MANIFEST_FOLDER: ocp.JsonCheckpointHandler(MANIFEST),
        }
        return ocp.CheckpointManager(
            self._directory,
            handler_registry=ocp.handlers.create_default_handler_registry(**handlers),
            options=ocp.CheckpointManagerOptions(
                preservation_policy=ocp.checkpoint_managers.LatestN(self._keep),
                enable_async_checkpointing=self._background,
                # In a bucket orbax would also delete the user's folders, which look unfinished.
                cleanup_tmp_directories=not is_url(self._directory),
            ),
        )

    def _steps_replaced_by(self, step: int) -> list[int]:
        """The damaged steps from `step` on. Raises if anything else is in the way."""
        steps = finished_steps(self._directory)
        if steps:
            newest = steps[max(steps)]
            if find_manifest(newest) is None and not (newest / STEP_ARRAYS).exists():
                raise FileExistsError(
                    f"Cannot save to {self._directory}: {newest} is not a checkpoint of this "
                    "library, and would be deleted as an old step. Nothing was changed."
                )
        later = [other for other in steps if other >= step]
        if sound := [other for other in later if other not in self._damaged_steps]:
            raise ValueError(
                f"Cannot save step {step}: {self._directory} has {_listed(sound)} already. To go "
                "back in a run, delete the later steps' folders, or save to another directory."
            )
        return later

    def _finish(self, claim: contextlib.ExitStack) -> None:
        """Holds the lock until orbax is done. Orbax raises any error again in `wait`."""
        with claim, contextlib.suppress(Exception):
            self._orbax.wait_until_finished()


def _whole_number(name: str, value: Any) -> int:
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name} must be an integer, not {type(value).__name__}.")


def _listed(steps: list[int]) -> str:
    return f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}"
