"""Where a statement was written, and how a message shows that."""

import re
from typing import NamedTuple

_MAX_SHOWN = 160
# "\r\r\n" is what a CRLF file becomes when Windows converts it again.
_LINE_END = re.compile("\r{0,2}\n|[\r\x85\u2028\u2029]")


class Line(NamedTuple):
    """A line of a file, or of an entry of `bindings`, which has no path."""

    path: str | None
    number: int
    text: str

    @property
    def shown(self) -> str:
        text = self.text.replace("\0", "").strip()
        return text if len(text) <= _MAX_SHOWN else text[:_MAX_SHOWN] + "..."

    def __str__(self) -> str:
        return f"{self.path}, line {self.number}" if self.path else f"binding `{self.shown}`"

    def report(self, problem: str) -> str:
        """A whole message: the place, the problem, and the line itself."""
        return f"{self}: {problem}" + (f"\n    {self.shown}" if self.path else "")


def split_lines(text: str, path: str | None = None) -> list[Line]:
    return [Line(path, number, line) for number, line in enumerate(_LINE_END.split(text), 1)]
