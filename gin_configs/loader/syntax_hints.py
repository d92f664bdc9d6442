"""Says why gin could not parse a line, and what to write."""

import ast
import operator
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from gin_configs.loader import names

_MAX_EXAMINED = 400
_STRING = re.compile(r"""[rb]?(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')""")
NUMBER = r"(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_START = r"(?<![\w.@%/])"
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}
_LITERALS = {
    **dict.fromkeys(("true", "yes", "on"), "True"),
    **dict.fromkeys(("false", "no", "off"), "False"),
    **dict.fromkeys(("none", "null", "nil"), "None"),
    **dict.fromkeys(("inf", "infinity"), "1e999"),
}


def explain_syntax(line: str) -> str | None:
    """The cause and the cure for a line that failed to parse, if the mistake is a known one."""
    code = _STRING.sub('""', line[:_MAX_EXAMINED]).strip()
    # A line that continues a list or a dict is all value.
    value = code.partition("=")[2].strip() if "=" in code else code
    checks = ((code, _STATEMENT_MISTAKES), (value, _VALUE_MISTAKES), (code, _COMMA_MISTAKES))
    for text, mistakes in checks:
        for pattern, advice in mistakes:
            if match := re.search(pattern, text):
                return match.expand(advice) if isinstance(advice, str) else advice(match)
    return None


def _strange_character(match: re.Match[str]) -> str:
    name = unicodedata.name(match[0], "a control character")
    return f"U+{ord(match[0]):04X} ({name}) cannot stand outside a string or a comment. Retype it."


def _digit_groups(match: re.Match[str]) -> str:
    digits = re.sub("[, ]", "", match[0])
    decimal = f", or {match[0].replace(',', '.')}" if match[0].count(",") == 1 else ""
    return f"A number cannot contain a comma or a space. Write {digits}{decimal}."


def _percentage(match: re.Match[str]) -> str:
    return f"gin has no percentages. Write {float(match[1]) / 100:g}."


def _arithmetic(match: re.Match[str]) -> str:
    expression = match[0].strip()
    try:
        result = repr(_evaluate(ast.parse(expression.replace("^", "**"), mode="eval").body))
    except (SyntaxError, ArithmeticError, KeyError, TypeError):
        return "gin does no arithmetic. Write the result."
    return f"gin does no arithmetic. Write {result.removesuffix('.0')} for `{expression}`."


def _evaluate(node: Any) -> float:
    if isinstance(node, ast.Constant):
        return float(node.value)  # type: ignore[arg-type]
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS[type(node.op)](_evaluate(node.operand))
    raise TypeError(node)


def _bare_word(match: re.Match[str]) -> str:
    word = match[0]
    last = word.rpartition(".")[2]
    if last.lower() in _LITERALS:
        cure = _LITERALS[last.lower()]
    elif re.fullmatch(r"b?float\d+|int\d+", last):
        cure = f'"{last}"'
    elif names.is_registered(word.rpartition("/")[2]):
        cure = f"@{word}()"
    else:
        cure = f'"{word}" for a string, or %{word} for a macro'
    return f"`{word}` is not a gin value. Write {cure}."


_Mistakes = list[tuple[str, str | Callable[[re.Match[str]], str]]]

# In each table the first match wins.
_STATEMENT_MISTAKES: _Mistakes = [
    (r"^(?:<{7}|={7}|>{7})", "This is left over from a merge conflict. Resolve it."),
    (r"^```", "This is a Markdown fence. Delete the line."),
    (r"(?:^|\s)(?://\s*[^\s\d]|/\*)|^(?://|;)", "Comments in gin start with `#`."),
    (r"[^\w\t\n -~]", _strange_character),
    (r"^--gin_\w+", r"`\g<0>` belongs on the command line. Write only the binding."),
    (r"^include\b", 'Write include "file.gin", with the quotation marks.'),
    (r"^(?:import|from)\b", "Write `import package.module`, one module a line."),
    (r"^[@%]([\w./]+)\s*=", r"The left side takes no `@` or `%`. Write `\1 = ...`."),
    (r"^([\w./]+)\s*(?::=?|==)\s*\S", r"A binding takes one `=`. Write `\1 = ...`."),
    (r"^([\w./]+):$", r"The lines under `\1:` must be indented, as `argument = value`."),
    (r'^([A-Za-z_][\w./]*)\s+[\w"@%\[][^=]*$', r"The `=` is missing. Write `\1 = ...`."),
    (r"^[\w./]+\s*=$", "The value is missing. Write it on this line, or end the line with `\\\\`."),
    (r"^[\w./]+(?:[-\s]+[\w./]+)+\s*=", "A name cannot contain a space or a hyphen."),
    (r";", "gin takes one statement a line, with no `;`."),
]
_VALUE_MISTAKES: _Mistakes = [
    (
        r"((?:\w+/)*[A-Z][\w.]*|(?<=@)[\w./]+)\(\s*[^\s)]",
        r"A reference takes no arguments. Write @\1(), and bind each argument on a line of its "
        r"own: `\1.argument = value`.",
    ),
    (r"^[1-9]\d{0,2}(?:[, ]\d{3})+$", _digit_groups),
    (r"^(-?\d+),(\d+(?:[eE][-+]?\d+)?)$", r"The decimal mark is a point. Write \1.\2."),
    (rf"{_START}({NUMBER})\s*%(?!\w)", _percentage),
    (rf"{_START}(?!(?:True|False|None)\b)[A-Za-z_][\w./]*", _bare_word),
    (
        rf"{_START}-?(?:\((?=[^,]*\)))?{NUMBER}(?:\)?\s*(?:\*\*|//|[-+*/^])\s*\(?-?{NUMBER})+"
        r"(?:\)(?=\s*$))?",
        _arithmetic,
    ),
    (r"%[\w./]+\s*[-+*/]|[-+*/]\s*%|\]\s*[+*]", "gin does no arithmetic. Write the result."),
    (rf"^\+({NUMBER})", r"A number takes no plus sign. Write \1."),
    (rf"{_START}0+([1-9]\d*)\b(?!\.)", r"A whole number cannot start with 0. Write \1."),
    (rf"{_START}(?>{NUMBER})[A-Za-z.][\w.]*", r"`\g<0>` is not a number. Write it as 0.5 or 1e4."),
]
_COMMA_MISTAKES: _Mistakes = [
    (r"^[\w./]+\s*=[^(\[{,]+,\s*\S", "Several values need brackets: [first, second]."),
    (
        r"^[\w./]+\s*=(?:[^(\[{,]|\([^()]*\)|\[[^][]*\])+,$",
        "A statement ends without a comma. Delete it.",
    ),
]
