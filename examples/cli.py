"""The command line that the examples share."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import gin_configs
from learned_opt_base import Optimizer


def make_parser(description: str | None, name: str) -> argparse.ArgumentParser:
    """A parser with `--output_dir`, which defaults to `outputs/<name>`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--output_dir",
        type=Path,
        default=Path("outputs", name),
        help="where to write (default: %(default)s)",
    )
    return parser


def add_gin_flags(parser: argparse.ArgumentParser, default_file: str) -> None:
    """Adds `--gin_file` and `--gin_param`, which `load_optimizer` reads."""
    parser.set_defaults(default_gin_file=default_file)
    parser.add_argument(
        "--gin_file",
        action="append",
        metavar="FILE",
        help=f"a path or a shipped file's name; may be repeated (default: {default_file})",
    )
    parser.add_argument(
        "--gin_param",
        action="append",
        default=[],
        metavar="BINDING",
        help="a binding such as 'Adam.beta2 = 0.95'; may be repeated",
    )


def load_optimizer(args: argparse.Namespace) -> Optimizer:
    """The optimizer that the gin flags describe."""
    with exit_on_bad_input():
        return gin_configs.load(*args.gin_file or [args.default_gin_file], bindings=args.gin_param)


@contextlib.contextmanager
def exit_on_bad_input() -> Iterator[None]:
    """Ends the program with the error's message, and no traceback, if the block refuses input."""
    try:
        yield
    except (OSError, SyntaxError, TypeError, ValueError) as error:
        sys.exit(f"error: {error}")


def positive_int(text: str) -> int:
    """An argparse type for counts."""
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)
