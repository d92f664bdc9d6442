"""The paths of parameters, and the flax boxes that add nothing to them."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
from flax import nnx
from flax.core import meta

from learned_opt_base.objects.pytree import Tree

KeyPath = tuple[Any, ...]
SlotAxes = tuple[int | None, ...]

# The fields that hold whatever a hook returned, or the slots of several optimizers.
_NESTING_FIELDS = ("own", "inner", "members")
_MEMBERS = jax.tree_util.GetAttrKey("members")


def is_box(node: object) -> bool:
    return isinstance(node, meta.AxisMetadata | nnx.Variable)


def unbox(tree: Tree) -> Tree:
    """The tree with `nn.Partitioned` and `nnx.Variable` replaced by what they hold."""

    def content(node: Any) -> Any:
        if not is_box(node):
            return node
        children = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
        return unbox(children[0] if len(children) == 1 else children)

    return jax.tree.map(content, tree, is_leaf=is_box)


def spell_path(keys: KeyPath) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def quote_path(path: str) -> str:
    return repr(path) if path else "the root"


def some_paths(paths: Iterable[str], most: int = 6) -> str:
    paths = list(paths)
    more = f" and {len(paths) - most} more" if len(paths) > most else ""
    return ", ".join(map(quote_path, paths[:most])) + more


def slot_axes(slot: tuple[int, ...], param: tuple[int, ...]) -> SlotAxes:
    """For each axis in a slot's shape, the axis of its parameter that it runs along, or None.

    A slot may have each axis in its place: whole, in blocks or reduced to 1. If not, axes of equal
    length are paired in order.
    """
    in_place = len(slot) >= len(param) and all(k > 0 and n % k == 0 for k, n in zip(slot, param))
    if in_place and (slot[: len(param)] == param or math.prod(slot) <= math.prod(param)):
        return tuple(axis if axis < len(param) and k > 1 else None for axis, k in enumerate(slot))
    axes: list[int | None] = []
    start = 0
    for length in slot:
        axis = param.index(length, start) if length > 1 and length in param[start:] else None
        start = start if axis is None else axis + 1
        axes.append(axis)
    return tuple(axes)


def _is_slot_field(key: Any) -> bool:
    return isinstance(key, jax.tree_util.GetAttrKey) and key.name not in _NESTING_FIELDS


def _box_like(box: Any, slot: Any, shape: tuple[int, ...]) -> Any:
    """`slot` in a copy of the box of a parameter of this shape, with the names of its own axes."""
    boxed = jax.tree.unflatten(jax.tree.structure(box), [slot])
    if slot.shape == shape:
        return boxed
    axes = slot_axes(slot.shape, shape)

    def along(names: Any) -> tuple[Any, ...]:
        # Without the mesh, only a whole axis is sure to divide evenly.
        return tuple(
            names[axis] if axis is not None and axis < len(names) and k == shape[axis] else None
            for k, axis in zip(slot.shape, axes)
        )

    if isinstance(box, meta.Partitioned):
        return boxed.replace(names=along(box.names))
    if not isinstance(box, nnx.Variable):
        return slot
    for key in ("out_sharding", "optimizer_sharding"):
        if names := box.get_metadata().get(key):
            boxed.set_metadata(key, along(getattr(names, "spec", names)))
    return boxed


class Layout:
    """The leaves of one parameter tree, in order. Every tree shaped like it is read through this.

    Hooks see trees without boxes, in which the leaves hidden from them are None.
    """

    def __init__(self, params: Tree) -> None:
        self._boxed = params
        flat, treedef = jax.tree.flatten_with_path(unbox(params))
        self.treedef: Any = treedef
        self.keys: list[KeyPath] = [keys for keys, _ in flat]
        self.paths = [spell_path(keys) for keys in self.keys]
        self.params = [leaf for _, leaf in flat]

    @functools.cached_property
    def known_paths(self) -> list[str]:
        """The paths, then those that hold None, as hidden leaves do for a contained `init`."""
        flat = jax.tree.leaves_with_path(self.whole, lambda leaf: leaf is None)
        hidden = [spell_path(keys) for keys, leaf in flat if leaf is None]
        return self.paths and self.paths + hidden

    @property
    def whole(self) -> Tree:
        """All the parameters, none hidden."""
        return self.unflatten(self.params)

    def flatten(self, tree: Tree) -> list[Any]:
        """What `tree` has in the place of each parameter, be it an array, None or a subtree."""
        return [None] * len(self.paths) if tree is None else self.treedef.flatten_up_to(tree)

    def unflatten(self, leaves: Iterable[Any]) -> Tree:
        return self.treedef.unflatten(leaves)

    def map(self, f: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
        """Applies `f` wherever `tree` is not None."""
        rows = zip(*map(self.flatten, (tree, *rest)))
        return self.unflatten([None if row[0] is None else f(*row) for row in rows])

    def merge(self, *trees: Tree) -> Tree:
        """For each leaf, the first tree's that is not None."""
        rows = zip(self.paths, *map(self.flatten, trees))
        return self.unflatten([next((x for x in row if x is not None), None) for _, *row in rows])

    def rebox(self, leaves: Iterable[Any]) -> Tree:
        """A tree in the user's own structure, boxes included."""
        return jax.tree.unflatten(jax.tree.structure(self._boxed), leaves)

    @functools.cached_property
    def _index(self) -> dict[KeyPath, int]:
        return {keys: index for index, keys in enumerate(self.keys)}

    def owner(self, keys: KeyPath) -> int | None:
        """The index of the parameter that a slot belongs to, whose path its own path contains."""
        for length in self._depths:
            starts = [
                start
                for start in range(len(keys) - length + 1)
                if keys[start : start + length] in self._index
                and keys[start - 1 : start] != (_MEMBERS,)
            ]
            if starts:
                # In `second_moment[1][0]` either index could be that of a list of parameters.
                start = max(starts, key=lambda at: (at > 0 and _is_slot_field(keys[at - 1]), at))
                return self._index[keys[start : start + length]]
        return None

    @functools.cached_property
    def _depths(self) -> list[int]:
        return sorted(set(map(len, self.keys)), reverse=True)

    def box_slots(self, slots: Tree) -> Tree:
        """Boxes each slot as its parameter is, so that flax derives the same partitioning."""
        boxes = [
            node if is_box(node) and len(leaves) == 1 else None
            for node in jax.tree.leaves(self._boxed, is_leaf=is_box)
            for leaves in [jax.tree.leaves(node)]
            for _ in leaves
        ]
        if all(box is None for box in boxes):
            return slots

        def box_slot(keys: KeyPath, slot: Any) -> Any:
            index = self.owner(keys)
            if index is None or boxes[index] is None:
                return slot
            return _box_like(boxes[index], slot, self.params[index].shape)

        return jax.tree.map_with_path(box_slot, slots)
