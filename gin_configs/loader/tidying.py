"""Rewrites text as people type and paste it into the plain form that gin's parser needs.

Every line keeps its number. Comments go, and the contents of ordinary strings are left alone.
"""

import re
from collections.abc import Iterator

from gin_configs.loader.limits import MAX_DEPTH
from gin_configs.loader.places import Place, Source
from gin_configs.loader.syntax_hints import explain_syntax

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
    | (?P<invisible> [\ufeff\u00ad\u200b-\u200f\u2060] )
    | (?P<minus> [\u2010-\u2013\u2212] )
    | [\w.]+ | .
    """,
    re.VERBOSE | re.DOTALL,
)
_PLAIN = {"comment": "", "continuation": "\\\n", "space": " ", "invisible": "", "minus": "-"}
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_WINDOWS_SEPARATOR = re.compile(r"\\\\|\\(?!u[0-9a-fA-F]{4}|\n)")


def tidy(source: Source) -> str:
    """Indentation survives only under a block's `Name:`, so tabs and spaces can be mixed."""
    tidied = []
    block_indent = None
    for statement in _statements(source):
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


def _statements(source: Source) -> Iterator[str]:
    """Splits at the line ends that are outside strings and brackets."""
    pieces: list[str] = []
    brackets: list[tuple[str, Place]] = []
    line = 1
    previous = ""
    for match in _PIECE.finditer(source.text + "\n\n"):
        kind = match.lastgroup or ""
        piece = _PLAIN.get(kind, match[0])
        if kind == "typeset_string":
            piece = f'"{piece[1:-1]}"'
        elif kind == "open_quote":
            raise _mistake(Place(source, line), "A quotation mark is never closed.")
        elif piece in ("%", "@") and previous == "-":
            # gin would drop the sign without a word.
            message = "gin cannot negate a macro or a reference. Write the number."
            raise ValueError(Place(source, line).report(message))
        elif piece in _CLOSING or piece in _CLOSING.values():
            _track_bracket(brackets, piece, Place(source, line))

        if piece == "\n" and not brackets:
            yield "".join(pieces)
            pieces = []
        else:
            pieces.append(piece)
        line += piece.count("\n")
        previous = piece.strip() or previous
    if brackets:
        bracket, place = brackets[-1]
        raise _mistake(place, f"This `{bracket}` is never closed. Add `{_CLOSING[bracket]}`.")


def _track_bracket(brackets: list[tuple[str, Place]], bracket: str, place: Place) -> None:
    if bracket in _CLOSING:
        brackets.append((bracket, place))
        if len(brackets) > MAX_DEPTH:
            raise ValueError(place.report(f"Brackets are nested deeper than {MAX_DEPTH}."))
    elif not brackets:
        raise _mistake(place, f"This `{bracket}` closes nothing.")
    elif bracket != _CLOSING[brackets[-1][0]]:
        opening, opened_at = brackets[-1]
        raise _mistake(place, f"The `{opening}` of line {opened_at.line} is closed by `{bracket}`.")
    else:
        brackets.pop()


def _mistake(place: Place, symptom: str) -> ValueError:
    # In `// don't`, the fault is the comment and not the apostrophe.
    first_word = "".join(place.text.split()[:1])
    cause = explain_syntax(first_word) if first_word.startswith(("//", ";")) else None
    return ValueError(place.report(cause or symptom))
