"""Turns the bytes that an editor saved into text whose lines end in a line feed."""

import codecs
import re

from gin_configs.loader.limits import MAX_BYTES

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
# "\r\r\n" is what a CRLF file becomes when Windows converts it again.
_LINE_END = re.compile("\r{0,2}\n|[\r\x85\u2028\u2029]")


def read_text(path: str) -> str:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than 1 MiB, the limit for a gin file.")
    # Ctrl-Z ends a DOS text file.
    text = unify_line_ends(_decode(data, path)).rstrip("\x1a")
    if text.startswith("{\\rtf"):
        raise ValueError(f"{path} is rich text (RTF). Save it as plain text.")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"{path}, line {line}: this is binary data, or UTF-16 added to a file in another "
            "encoding. Save the file as plain text in UTF-8."
        )
    return text


def unify_line_ends(text: str) -> str:
    return _LINE_END.sub("\n", text)


def _decode(data: bytes, path: str) -> str:
    encoding = _wide_encoding(data)
    if encoding is None:
        lines = data.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
        return "".join(map(_decode_line, lines))
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} starts as {encoding.upper()} text but is cut short or damaged at byte "
            f"{error.start}. Save it again as plain text in UTF-8."
        ) from None


def _wide_encoding(data: bytes) -> str | None:
    """Needs no byte-order mark: without one, a gin file starts with an ASCII character."""
    for encoding in _WIDE_ENCODINGS:
        first = data[: len("#".encode(encoding))].decode(encoding, errors="ignore")
        if first == "\ufeff" or "\t" <= first <= "~":
            return encoding
    return None


def _decode_line(line: bytes) -> str:
    """Line by line, because a file that two editors have touched can hold both encodings."""
    try:
        return line.decode("utf-8")
    except UnicodeDecodeError:
        return line.decode("cp1252", errors="replace")
