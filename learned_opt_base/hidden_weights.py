"""Tells the weights inside a model from those at its ends, by the names that models use."""

import re
from typing import Any

from learned_opt_base import selectors
from learned_opt_base.objects.component import Component, builtin


def _has_word(*words: str) -> re.Pattern[str]:
    return re.compile(rf"(.*_)?({'|'.join(words)})\d*(_.*)?")


# Each pattern must match a whole key, in snake case and without its index.
_ARRAY = re.compile(r"weight|kernel|w")
_CONTAINER = re.compile(
    r"params|module|(base_|language_)?model|_orig_mod|(raw_)?value"
    r"|transformer|decoder|cls|predictions"
)
_EMBEDDING = re.compile(r".*embed.*|(.*_)?(embs?|wte|wpe)(_.*)?")
_TABLE = re.compile(
    r"shared|(.*_)?(tok|tokens?|cls|pos|positions?|pe)|pos(ition(al)?)?_enc.*|rel_pos.*"
)
_HEAD = re.compile(
    r"(?!multi_)(.*_)?(head|classifier|readout)|(.*_)?logits?(_.*)?"
    r"|qa_outputs|lm_heads|vocab_projector"
)
_LAST_LAYER = re.compile(r"fc|score|decoder|proj_out|output(_layer|_proj.*)?|final_(dense|linear)")
_ATTENTION_INPUT = re.compile(r"(w_?)?[qkv]v?(_proj)?|query|key|value")
_ROUTER = _has_word("router", "gating_network")
_DEPTHWISE = _has_word("depthwise", "dw", "dwconv")
_ELEMENTWISE = _has_word(
    *("bias", "biases", "scale", "offset", "gamma", "beta", "gain", "[a-z]*norm", "ln", "bn"),
    *("a_log", "mask", "freqs?", "rope", "rotary"),
)
_SHORT_BIAS = re.compile(r"b\d*(_.*)?")


def _keys(path: str) -> list[str]:
    """`Encoder_0/layers.3.LMHead` gives `encoder`, `layers` and `lm_head`."""
    path = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", path).lower()
    keys = (re.sub(r"_\d+$", "", key) for key in re.split(r"[/.]", path))
    return [key for key in keys if key not in ("", "~")]


def _is_hidden(path: str, shape: tuple[int, ...]) -> bool:
    if sum(length > 1 for length in shape) < 2:
        return False
    *modules, array = _keys(path) or [""]
    names = [key for key in modules if not key.isdigit()]
    if not _ARRAY.fullmatch(array) and not array.isdigit():
        names.append(array)
    parent, name = ["", "", *names][-2:]
    if _ATTENTION_INPUT.fullmatch(name):
        return True
    is_outermost = all(map(_CONTAINER.fullmatch, modules[:-1] if array != name else modules))
    # torch and Equinox call it `weight`, and put the outputs first.
    inputs, outputs = shape[1::-1] if array == "weight" else shape[-2:]
    is_in_expert = any("expert" in key for key in names)
    return not (
        any(map(_EMBEDDING.fullmatch, (parent, name)))
        or any(_HEAD.fullmatch(key) or _ROUTER.fullmatch(key) for key in names)
        or (is_outermost and _LAST_LAYER.fullmatch(name))
        or (array != "kernel" and (_TABLE.fullmatch(name) or _ELEMENTWISE.fullmatch(name)))
        or _SHORT_BIAS.fullmatch(array)
        # The gate of an MLP widens, and the one that picks experts narrows.
        or (
            (name == "gate" or (parent, name) == ("gate", "wg"))
            and outputs < inputs
            and not is_in_expert
        )
        or (len(shape) > 2 and (inputs == 1 or _DEPTHWISE.fullmatch(name)))
    )


@builtin
class HiddenWeights(Component):
    """Selects the dense and convolution weights inside a model.

    It reads the keys of a path, split at "/" and ".". It leaves out embeddings, tokens, output
    heads, routers, biases and norms of any rank, and depthwise filters.

    Args:
        exclude: One more selector of leaves to leave out, such as a head with an unusual name.
    """

    exclude: selectors.Selector | None = None

    def __call__(self, path: str, leaf: Any) -> bool:
        is_excluded = self.exclude is not None and selectors.matches(self.exclude, path, leaf)
        return not is_excluded and _is_hidden(path, tuple(leaf.shape))
