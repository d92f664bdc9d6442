"""Reads files and their includes, and hands each statement to gin."""

import contextlib
import os
import pkgutil
import re
import tokenize
from collections.abc import Iterator
from typing import Any

import gin
from gin import config as gin_config
from gin import config_parser

from gin_configs.loader import names, references
from gin_configs.loader.bindings import Binding, Bindings
from gin_configs.loader.decoding import read_text
from gin_configs.loader.finding import find_file
from gin_configs.loader.gin_errors import without_trailer
from gin_configs.loader.isolation import blank_gin
from gin_configs.loader.limits import MAX_DEPTH, MAX_FILES
from gin_configs.loader.places import Place, Source
from gin_configs.loader.syntax_hints import explain_syntax
from gin_configs.loader.tidying import tidy


class Reader:
    """Reads sources in order. A later binding replaces an earlier one."""

    def __init__(self) -> None:
        self.bindings = Bindings()
        # These served their own file's optimizer, so a later override may leave them unused.
        self.used_by_own_file: set[Binding] = set()
        self._referenced: set[str] = set()
        self._open_files: list[str] = []
        self._files_read = 0

    def read_file(self, name: str, included_at: Place | None = None) -> None:
        with _errors_at(included_at):
            path = find_file(name, included_at.source.path if included_at else None)
            self._check_include(path)
            source = Source(read_text(path), path)
        self._files_read += 1
        self._open_files.append(path)
        self.read(source)
        self._open_files.pop()
        # A file that is not yet a whole configuration is judged at the end.
        with contextlib.suppress(ValueError):
            used = references.trace(self.bindings)
            self.used_by_own_file.update(b for b in used if b.place.source is source)

    def read(self, source: Source) -> None:
        with gin_config._parse_scope() as context:
            for statement in _parse(source, _Delegate(self._referenced)):
                place = Place(source, statement.location.line_num)
                if isinstance(statement, config_parser.IncludeStatement):
                    self.read_file(statement.filename, place)
                elif isinstance(statement, config_parser.ImportStatement):
                    _import(statement, context, place)
                elif isinstance(statement, config_parser.BlockDeclaration):
                    with _errors_at(place):
                        names.look_up(statement.selector, self._referenced)
                else:
                    with _errors_at(place):
                        self._bind(statement, place)

    def _bind(self, statement: config_parser.BindingStatement, place: Place) -> None:
        scope, name, argument, value, _ = statement
        if not argument:
            scope, name, argument = f"{scope}/{name}".lstrip("/"), names.MACRO, "value"
        configurable = names.look_up(name, self._referenced)
        names.check_argument(configurable, argument)
        # A fresh scope reads the full name in gin's registry, whatever the file has imported.
        with gin_config._parse_scope():
            gin.bind_parameter((scope, configurable.selector, argument), value)
        self.bindings.add(Binding(scope, configurable, argument, value, place))

    def _check_include(self, path: str) -> None:
        for index, open_file in enumerate(self._open_files):
            if os.path.samefile(open_file, path):
                cycle = " -> ".join([*self._open_files[index:], path])
                raise ValueError(f"The file includes itself, in the cycle {cycle}.")
        if len(self._open_files) > MAX_DEPTH:
            raise ValueError(f"Includes are nested deeper than {MAX_DEPTH}.")
        if self._files_read >= MAX_FILES:
            raise ValueError(f"More than {MAX_FILES:,} files are included, counting repeats.")


class _Delegate(gin_config.ParserDelegate):
    """Checks each `@name` as it is read, and notes what it stands for."""

    def __init__(self, referenced: set[str]) -> None:
        super().__init__()
        self._referenced = referenced
        self.latest = ""

    def configurable_reference(self, scoped_selector: str, evaluate: bool) -> Any:
        self.latest = scoped_selector
        self._referenced.add(names.look_up(scoped_selector.rpartition("/")[2]).selector)
        return gin_config.ConfigurableReference(scoped_selector, evaluate)

    def macro(self, name: str) -> Any:
        self.latest = name
        return super().macro(name)


def _parse(source: Source, delegate: _Delegate) -> Iterator[Any]:
    tidied = Source(tidy(source))
    parser = None

    def syntax_error(line: int, symptom: str) -> ValueError:
        line = min(line, len(source.lines))
        cause = explain_syntax(Place(tidied, line).text)
        return ValueError(Place(source, line).report(cause or f"gin cannot parse this: {symptom}"))

    try:
        parser = config_parser.ConfigParser(tidied.text, delegate)
        yield from parser
    except SyntaxError as error:
        line = error.lineno or 1
        if error.msg.startswith("Expected indentation"):
            line = _last_line_with(r":$", tidied, line - 1)
        raise syntax_error(line, error.msg.splitlines()[-1].strip()) from None
    except tokenize.TokenError as error:
        symptom, (line, _) = error.args
        raise syntax_error(line, f"{symptom}.") from None
    except (ValueError, TypeError) as error:
        # The parser has read ahead, and a value can span lines.
        line = parser.current_token.start[0] if parser else 1
        if isinstance(error, ValueError):
            line = _last_line_with(rf"[@%]\s*{re.escape(delegate.latest)}\b", tidied, line)
        raise ValueError(Place(source, line).report(str(without_trailer(error)))) from None


def _last_line_with(pattern: str, source: Source, last: int) -> int:
    matching = (n for n in range(last, 0, -1) if re.search(pattern, Place(source, n).text))
    return next(matching, last)


def _import(statement: config_parser.ImportStatement, context: Any, place: Place) -> None:
    try:
        # What a module binds while it is imported would count in the first load only.
        with blank_gin():
            context.process_import(statement)
    except ImportError as error:
        installed = (module.name for module in pkgutil.iter_modules())
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        advice = names.suggest(missing, installed) if missing and "." not in missing else ""
        message = place.report(f"Cannot import {statement.module}: {error}.", advice)
        raise ValueError(message) from error
    except SyntaxError as error:
        if not statement.module.startswith("__gin__."):
            raise
        advice = "gin takes only `from __gin__ import dynamic_registration`, as the first import."
        raise ValueError(place.report(advice)) from error


@contextlib.contextmanager
def _errors_at(place: Place | None) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        if place is None:
            raise
        kind = type(error) if isinstance(error, OSError) else ValueError
        raise kind(place.report(str(error))) from None
