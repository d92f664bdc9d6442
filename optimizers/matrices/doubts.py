"""Warnings for leaves that may not be the matrices that they are taken for."""

import re
from collections.abc import Callable
from typing import Any

import jax

from learned_opt_base import Context, HiddenWeights, Tree
from learned_opt_base.extend import some_paths, unbound

HIDDEN = unbound(HiddenWeights)

_WEIGHT = re.compile(r"(^|[/._])weight$")
_HEADS = re.compile(r"(^|[/.])((w_?)?(q|k|v|kv|qkv)(_proj)?|query|key|value)([/.](kernel|w))?$")
_ATTENTION = re.compile(r"attn|attention|(^|[/.])(query|key|value|out)[/.]kernel$", re.IGNORECASE)
_CONVOLUTION = re.compile(r"conv[^/.]*([/.]\d+)?[/.][^/.]*$|conv[^/.]*$", re.IGNORECASE)
_DENSE = re.compile(r"(dense|linear)[^/.]*[/.][^/.]*$", re.IGNORECASE)
_EXPERTS = re.compile(r"experts?(?![a-z]|[/._]?\d)", re.IGNORECASE)
_SCAN = re.compile(r"scan|stacked|(^|[/._])(layers|blocks)(?![a-z]|[/._]?\d)", re.IGNORECASE)


def _paths_where(
    is_doubtful: Callable[..., Any], params: Tree, ctx: Context, *rest: Tree
) -> list[str]:
    """The paths for which `is_doubtful(path, spec, *rest)` holds."""

    def path_if(_: Any, path: str, *others: Any) -> str | None:
        return path if is_doubtful(path, *others) else None

    return jax.tree.leaves(ctx.map_whole(path_if, params, ctx.paths, ctx.leaf_specs, *rest))


def warn_of_outer_layers(owner: str, params: Tree, ctx: Context) -> Tree:
    """For leaves that a default mask took. Returns `params` without those that it names."""

    def is_outer(path: str, spec: jax.ShapeDtypeStruct) -> bool:
        # The one row or column of a last layer is at worst normalized, which does no harm.
        is_row = spec.ndim == 2 and min(spec.shape) == 1
        return not is_row and not HIDDEN(path, spec)

    if paths := _paths_where(is_outer, params, ctx):
        ctx.warn(
            f"{owner} orthogonalizes {some_paths(paths)}, which may be embeddings, heads, routers, "
            "biases or depthwise filters. Give mask=HiddenWeights() to leave those to the "
            "fallback, or mask=optimizers.muon.hidden_weights to go on as now"
        )
    return ctx.map_whole(lambda p, path: None if path in paths else p, params, ctx.paths)


def warn_of_orientation(owner: str, params: Tree, out_axes: Tree, ctx: Context) -> None:
    """For the leaves whose `out_axes` are None, and would be taken for the last."""

    def is_either_way(path: str, spec: jax.ShapeDtypeStruct, given: Any) -> Any:
        is_square = spec.ndim == 2 and spec.shape[0] == spec.shape[1]
        return given is None and spec.ndim > 1 and not is_square and _WEIGHT.search(path)

    if paths := _paths_where(is_either_way, params, ctx, out_axes):
        ctx.warn(
            f"{owner} cannot tell which axis of {some_paths(paths)} has the outputs. Give "
            "out_axes=[('.*weight', 0)] if they come first, as in torch and Equinox, or "
            "out_axes=[('.*weight', -1)] if they come last, as in GPT-2's files"
        )


def warn_of_heads(owner: str, params: Tree, out_axes: Tree, ctx: Context) -> None:
    """For attention kernels of rank 3 whose `out_axes` are None."""

    def has_heads(path: str, spec: jax.ShapeDtypeStruct, given: Any) -> Any:
        return given is None and spec.ndim == 3 and _HEADS.search(path)

    if paths := _paths_where(has_heads, params, ctx, out_axes):
        ctx.warn(
            f"{owner} takes only the last axis of {some_paths(paths)} for the outputs. If the "
            "axes are inputs, heads and features, give out_axes=[(selector, (1, 2))]"
        )


def warn_of_stacks(owner: str, params: Tree, ctx: Context, out_axes: Tree = None) -> Tree:
    """For layers or experts outside `Stacked`. Returns `params` without those that it names."""
    shapes = dict(
        zip(jax.tree.leaves(ctx.paths), (s.shape for s in jax.tree.leaves(ctx.leaf_specs)))
    )

    def is_stack(path: str, spec: jax.ShapeDtypeStruct, layer_axes: int, given: Any) -> Any:
        if spec.ndim < 3 or spec.shape[0] == 1 or not HIDDEN(path, spec):
            return False
        module = re.sub(r"[^/.]*$", "", path)
        bias = shapes.get(f"{module}bias", shapes.get(f"{module}b"))
        # One layer's bias has the kernel's last axes. A stack's begins with the layers too.
        if bias is not None and not _WEIGHT.search(path):
            if bias != spec.shape[spec.ndim - len(bias) :]:
                return bias[0] == spec.shape[0]
            if len(bias) == 1:
                return False
        if _CONVOLUTION.search(path):
            return spec.ndim > 5
        is_scanned = not layer_axes and _SCAN.search(path)
        if _ATTENTION.search(path):
            return is_scanned or (spec.ndim > 3 and given is None)
        if _EXPERTS.search(path):
            return True
        if spec.ndim > 3:  # Most often a convolution under another name.
            return given is None and _DENSE.search(path)
        return is_scanned or (given is None and module)

    if paths := _paths_where(is_stack, params, ctx, ctx.layer_axes, out_axes):
        ctx.warn(
            f"{owner} takes each of {some_paths(paths)} for one weight, but they look like stacks "
            "of layers or experts. Put Stacked(opt, selector) around it, with axes=2 for experts "
            "in scanned layers"
            + ("" if out_axes is None else ". If each is one weight, name its out_axes")
        )
    return ctx.map_whole(lambda p, path: None if path in paths else p, params, ctx.paths)
