"""Rewrites text as people type and paste it into the plain form that gin's parser needs.

Every line keeps its number. Comments go, and the contents of ordinary strings are left alone.
"""

import re
from collections.abc import Iterator

from gin_configs.loader.limits import MAX_DEPTH
from gin_configs.loader.lines import Line

_PIECE = re.compile(
    r"""
      (?P<comment> \#[^\n]* )
    | (?P<string> "{3}(?:\\.|[^\\])*?"{3} | '{3}(?:\\.|[^\\])*?'{3}
                | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*' )
    | (?P<typeset_string> [\u201c-\u201e][^\u201c-\u201e"\n]*[\u201c\u201d"]
                        | [\u2018-\u201a][^\u2018-\u201a'\n]*[\u2018\u2019'] )
    | (?P<open_quote> ["'\u2018-\u201e] )
    | (?P<continuation> \\[^\S\n]*\n )
    | (?P<space> [^\S\n\t] )
    | (?P<invisible> [\ufeff\u00ad\u200b-\u200f\u2060\x1a] )
    | (?P<minus> [\u2010-\u2013\u2212] )
    | [\w.]+ | .
    """,
    re.VERBOSE | re.DOTALL,
)
_PLAIN = {"comment": "", "continuation": "\\\n", "space": " ", "invisible": "", "minus": "-"}
_WINDOWS_SEPARATOR = re.compile(r"\\\\|\\(?!u[0-9a-fA-F]{4}|\n)")


def tidy(lines: list[Line]) -> str:
    """Indentation survives only under a block's `Name:`, so tabs and spaces can be mixed."""
    tidied = []
    block_indent = None
    for statement in _statements(lines):
        code = statement.strip()
        indent = len(statement[: statement.index(code)].expandtabs())
        if re.match(r"""include\s*r?["']""", code):
            code = _WINDOWS_SEPARATOR.sub("/", code)
        if code.endswith(":"):
            block_indent = indent
        elif code and block_indent is not None and indent > block_indent:
            code = " " + code
        elif code:
            block_indent = None
        tidied.append(code + "\n")
    return "".join(tidied)


def _statements(lines: list[Line]) -> Iterator[str]:
    """Splits at the line ends outside strings and brackets. Lines that continue are indented."""
    pieces: list[str] = []
    brackets: list[Line] = []
    index, previous = 0, ""
    for match in _PIECE.finditer("".join(f"{line.text}\n" for line in lines) + "\n"):
        kind = match.lastgroup or ""
        piece = f'"{match[0][1:-1]}"' if kind == "typeset_string" else _PLAIN.get(kind, match[0])
        if piece in ("(", "[", "{"):
            brackets.append(lines[index])
        elif piece in (")", "]", "}") and brackets:
            brackets.pop()
        if problem := _problem(match, piece, previous, len(brackets)):
            raise ValueError(lines[index].report(problem))
        if piece == "\n" and not brackets:
            yield "".join(pieces)
            pieces = []
        else:
            pieces.append(f"{piece} " if piece in ("\n", "\\\n") else piece)
        index += piece.count("\n")
        previous = piece.strip() or previous
    if brackets:
        raise ValueError(brackets[-1].report("A bracket is never closed."))


def _problem(match: re.Match[str], piece: str, previous: str, depth: int) -> str | None:
    # Zeros count in a comment too, where they may stand for lines that a crash has wiped out.
    if "\ufffd" in piece or "\0" in match[0]:
        return "This is not text. Save the file as plain text in UTF-8."
    if match["open_quote"]:
        return "A quotation mark is never closed."
    if piece in ("%", "@") and previous == "-":  # gin would drop the sign without a word.
        return "gin cannot negate a macro or a reference. Write the number."
    if depth > MAX_DEPTH:
        return f"Brackets are nested deeper than {MAX_DEPTH}."
    return None
