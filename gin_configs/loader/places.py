"""Where a statement was written, and how a message shows that."""

import dataclasses
import functools

_MAX_SHOWN = 160


def _shorten(text: str) -> str:
    text = text.strip()
    return text if len(text) <= _MAX_SHOWN else text[:_MAX_SHOWN] + "..."


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """The text of a file, or of an entry of `bindings`, which has no path."""

    text: str
    path: str | None = None

    @functools.cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")


@dataclasses.dataclass(frozen=True)
class Place:
    source: Source
    line: int

    @property
    def text(self) -> str:
        return "".join(self.source.lines[self.line - 1 : self.line])

    def __str__(self) -> str:
        if self.source.path is None:
            return f"binding `{_shorten(self.text)}`"
        return f"{self.source.path}, line {self.line}"

    def report(self, *sentences: str) -> str:
        """A whole message: the place, the sentences that are not empty, and the line itself."""
        message = f"{self}: {' '.join(filter(None, sentences))}"
        return message if self.source.path is None else f"{message}\n    {_shorten(self.text)}"
