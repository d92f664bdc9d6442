"""Reads the exceptions that come out of gin."""

import traceback
import types

from gin import config as gin_config


def without_trailer(error: BaseException) -> BaseException:
    """gin raises a proxy that adds "In call to configurable ..." to the exception it caught."""
    while (caught := error.__context__) is not None and _is_proxy(type(error), type(caught)):
        error = caught
    return error


def _is_proxy(kind: type, original: type) -> bool:
    return kind.__bases__ == (original,) and kind.__name__ == original.__name__


def references_in_progress(error: BaseException) -> list[gin_config.ConfigurableReference]:
    """The `@name()` and `%name` that were being evaluated, outermost first."""
    evaluate = gin_config.ConfigurableReference.__deepcopy__.__code__
    return [frame.f_locals["self"] for frame in _frames(error) if frame.f_code is evaluate]


def calls_in_progress(error: BaseException) -> list[tuple[str, str]]:
    """The scope and selector of each configurable that was running, even if Python called it."""
    variables = (f.f_locals for f in _frames(error) if f.f_code.co_name == "gin_wrapper")
    return [(v["scope_str"], v["current_selector"]) for v in variables if "scope_str" in v]


def _frames(error: BaseException) -> list[types.FrameType]:
    # A frame that has caught the error and raised a proxy is listed twice.
    return list(dict.fromkeys(frame for frame, _ in traceback.walk_tb(error.__traceback__)))
