"""Has gin parse lines into statements, and says what to write in place of one that it cannot."""

import re
import tokenize
from collections.abc import Iterator
from typing import Any

from gin import config_parser

from gin_configs.loader.lines import Line
from gin_configs.loader.reference import Delegate, as_raised
from gin_configs.loader.tidying import tidy

_STRING = re.compile(r"""[rb]?(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')""")
_ITEM = r"(?:^|[\[({,:])\s*(?!(?:True|False|None)\b)"
# The first pattern that is found in the value wins.
_MISTAKES = {
    r"@([\w./]+)\(\s*[^\s)]": r"A reference takes no arguments. Write @\1(), and bind each "
    r"argument on a line of its own: `\1.argument = value`.",
    rf"{_ITEM}((?i:true))\b": r"`\1` is not a gin value. Write True.",
    rf"{_ITEM}((?i:false))\b": r"`\1` is not a gin value. Write False.",
    rf"{_ITEM}((?i:none|null))\b": r"`\1` is not a gin value. Write None.",
    rf"{_ITEM}([A-Za-z_][\w./]*)": r'`\1` is not a gin value. Write "\1" for a string, '
    r"%\1 for a macro, or @\1() for an instance.",
    r"^([1-9]\d{0,2}),(\d{3})$": r"A number cannot contain a comma. Write \1\2, or \1.\2.",
    r"^(-?\d+),(\d[\deE+-]*)$": r"The decimal mark is a point. Write \1.\2.",
    r"(?:\d|[)\]]|%[\w./]++)\s*[-+*/^]+\s*[\d.(\[%]": "gin does no arithmetic. Write the result.",
}


def parse(lines: list[Line]) -> Iterator[tuple[Any, Line]]:
    text, parser = tidy(lines), None
    try:
        parser = config_parser.ConfigParser(text, Delegate())
        for statement in parser:
            yield statement, lines[statement.location.line_num - 1]
    except (SyntaxError, tokenize.TokenError, ValueError, TypeError) as error:
        number, column = parser.current_token.start if parser else (1, 0)
        *before, current = text.split("\n")[:number]
        if isinstance(error, SyntaxError | tokenize.TokenError):
            problem = _known_mistake(current) or f"gin cannot parse this: {error.args[0]}"
        else:
            # A value is refused once the token after it is read, which may be on a later line.
            number = "\n".join([*before, current[:column]]).rstrip().count("\n") + 1
            problem = str(as_raised(error))
        raise ValueError(lines[min(number, len(lines)) - 1].report(problem)) from None


def _known_mistake(line: str) -> str | None:
    code = _STRING.sub('""', line[:400])
    # `tidy` indents the lines that continue a value. They are all value.
    if "=" not in code and not code.startswith(" "):
        return 'Write `name = value`, `import module`, `include "file.gin"` or `# comment`.'
    for pattern, advice in _MISTAKES.items():
        if match := re.search(pattern, code.split("=", 1)[-1].strip()):
            return match.expand(advice)
    return None
