"""However an editor saved the file, the optimizer is the clean file's."""

import codecs
import os

import pytest

from gin_configs import load
from optimizers import Adam, WeightDecay

pytestmark = pytest.mark.filterwarnings("error")

CLEAN = """\
# Réglages d'entraînement… (50 €)
import optimizers
optimizer = @WeightDecay()
WeightDecay.opt = @Adam()  # déjà vu
WeightDecay.weight_decay = \\
    0.1
WeightDecay.mask = [
    ("entrée/#1 .*", 2.0),
]
Adam:
    learning_rate = 3e-4
    beta2 = 0.95
"""
EXPECTED = WeightDecay(Adam(3e-4, beta2=0.95), 0.1, mask=[("entrée/#1 .*", 2.0)])
HEAD, TAIL = CLEAN.split("Adam:")
TAIL = "Adam:" + TAIL
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]

SAVED = {
    "clean": CLEAN,
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    **{f"{name} with a mark": ("\ufeff" + CLEAN).encode(name) for name in WIDE},
    **{f"{name} without a mark": CLEAN.encode(name) for name in WIDE},
    "windows-1252": CLEAN.encode("cp1252"),
    "two marks": "\ufeff\ufeff" + CLEAN,
    "files with marks joined": "\ufeff" + HEAD + "\ufeff" + TAIL,
    "windows-1252 comment": CLEAN.encode() + "# été\n".encode("cp1252"),
    "shift-jis comment": "# 学習率の表\n".encode("shift_jis") + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "crlf converted twice": CLEAN.replace("\n", "\r\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": HEAD.replace("\n", "\r\n") + TAIL.replace("\n", "\r"),
    "unicode line separators": CLEAN.replace("\n", "\u2028"),
    "no last line end": CLEAN.rstrip(),
    "ctrl-z": CLEAN + "\x1a",
    "form feed": HEAD + "\f\n" + TAIL,
    "blank lines": CLEAN.replace("\n", "\n \t\n").replace("\\\n \t\n", "\\\n"),
    "trailing spaces": CLEAN.replace("\n", " \t\n"),
    "tabs": CLEAN.replace("    ", "\t").replace(" = ", "\t=\t"),
    "tabs and spaces in a block": CLEAN.replace("    learning_rate", "\tlearning_rate"),
    "all indented": "".join("    " + line for line in CLEAN.splitlines(keepends=True)),
    "ragged indents": CLEAN.replace("\nimport", "\n\timport").replace("\nopt", "\n  opt"),
    "no-break spaces": CLEAN.replace(" = ", "\u00a0=\u202f").replace("    ", "\u00a0" * 4),
    "zero-width spaces": CLEAN.replace("@", "@\u200b"),
    "curly quotes": CLEAN.replace('("', "(\u201c").replace('",', "\u201d,"),
    "curly single quotes": CLEAN.replace('("', "(\u2018").replace('",', "\u2019,"),
    "minus sign": CLEAN.replace("3e-4", "3e\u22124"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_gives_the_clean_files_optimizer(write, content):
    assert load(write(content)) == EXPECTED


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_errors_count_lines_as_the_editor_does(write, line_end):
    text = (CLEAN + "Adam.beta3 = 0.5\n").replace("\n", line_end)
    with pytest.raises(ValueError, match=r"^run\.gin, line 13: "):
        load(write(text.encode("utf-8-sig")))


def test_strings_keep_what_is_tidied_elsewhere(write):
    pattern = "a\u00a0\u2212\u201c\t(#)"
    text = CLEAN.replace("entrée/#1 .*", pattern)
    assert load(write(text)) == EXPECTED.replace(mask=[(pattern, 2.0)])


NOT_TEXT = {
    "zeros from a comment on": (HEAD + "# Adam" + "\0" * 40, "line 10: This is not text"),
    "zip": (b"PK\x03\x04\x14\x00\x06\x00", "not text"),
    "rtf": (rb"{\rtf1\ansi optimizer = @Adam()}", "line 1: gin cannot parse this"),
    "utf-16 added to utf-8": (CLEAN.encode() + "a = 1".encode("utf-16-le"), "line 13: .*not text"),
    "only a mark": (codecs.BOM_UTF8, "Nothing defines the macro `optimizer`"),
    "empty": (b"", "Nothing defines the macro `optimizer`"),
}


@pytest.mark.parametrize(("content", "message"), NOT_TEXT.values(), ids=NOT_TEXT)
def test_refuses_what_is_not_a_configuration(write, content, message):
    with pytest.raises(ValueError, match=message):
        load(write(content))


def test_size_limit_is_one_mebibyte(write):
    padded = (CLEAN.encode() + b"#").ljust(2**20, b"x")
    assert load(write(padded)) == EXPECTED
    with pytest.raises(ValueError, match=r"run\.gin is larger than 1 MiB"):
        load(write(padded + b"x"))


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")
def test_reads_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, CLEAN.encode())
    os.close(writing)
    try:
        assert load(f"/dev/fd/{reading}") == EXPECTED
    finally:
        os.close(reading)
