"""A text file's bytes -> text with plain line ends."""

import codecs
import re

from gates.common.errors import InputError
from gates.prompts.source import Source, excerpt

# UTF-32 comes first, as its little-endian mark starts with UTF-16's.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
NOT_PROMPTS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or as plain text",
    b"\x1f\x8b": "compressed with gzip twice. Unpack it",
    b"PAR1\x15": "a Parquet file. Set prompts.format=parquet",
    b"%PDF-": "a PDF. Save the prompts as plain text",
    b"{\\rtf": "rich text. Save it as plain text",
}

_LETTER = "A-Za-zÀ-ÖØ-öø-ÿ"
# Nearly any bytes decode as Windows-1252. These are what another encoding then looks like.
_NOT_WESTERN = re.compile(
    rf"""[À-ÖØ-öø-ÿ]{{4}}                                         # a word of Cyrillic, Greek or Arabic
    | [À-ÖØ-öø-ÿ][^\x00-\x7f]{{4}}[À-ÖØ-öø-ÿ] | [‚ƒ][^\x00-\x7f]  # Chinese, Japanese or Korean
    | [{_LETTER}][‚ƒ†‡ˆ‰˜¢£¤¥¦§¨¬¯±³¶¸¹¼½¾¿¡][{_LETTER}]          # a sign inside a word: Polish, DOS
    | [a-z][À-ÖØ-ÞŠŽŸŒ]                                           # a capital inside a word: Mac Roman
    | [ÂÃ][^\x00-\x7fÀ-ÿ] | â€                                    # UTF-8 among other bytes
    """,
    re.VERBOSE,
)


def decode(data: bytes, source: Source) -> str:
    for start, what in NOT_PROMPTS.items():
        if data.startswith(start):
            raise InputError(f"{source.name} is {what}.")
    encoding = source.settings.encoding or _marked_encoding(data)
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeError as error:
        if encoding:
            raise InputError(
                f"{source.name} is not valid {encoding} ({error}). Save it again as UTF-8, or name its "
                "encoding with prompts.encoding=NAME."
            ) from None
        text = _as_windows_1252(data, source)
    if "\0" in text:
        raise InputError(
            f"{source.name} holds NUL bytes, so it is not text, or not in one encoding. Save it again as "
            "UTF-8, or name its encoding, as in prompts.encoding=utf-16-le."
        )
    # CR CR LF is what Python's csv module writes on Windows, unless it is told otherwise.
    text = re.sub(r"\r\r\n|\r\n?", "\n", text.removesuffix("\x1a"))
    # Files that were joined with cat have a mark at the start of each part.
    return _unfenced(re.sub("^\ufeff+", "", text, flags=re.MULTILINE))


def _unfenced(text: str) -> str:
    """Blank out a Markdown fence around the whole file, as a copy from a chat has. No line moves."""
    opening = re.match(r"(\s*)```\w* *(?=\n)", text)
    if opening and text.rstrip().endswith("\n```") and text.count("\n```", opening.end()) == 1:
        return opening[1] + text.rstrip()[opening.end() : -len("```")]
    return text


def _marked_encoding(data: bytes) -> str | None:
    for mark, encoding in MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-16 with no mark: the high bytes of its ASCII characters are zeros, all on one side.
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(data[:4096]) // 8):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _as_windows_1252(data: bytes, source: Source) -> str:
    text = data.decode("cp1252", "replace")
    doubt = re.search("\ufffd", text) or _NOT_WESTERN.search(text)
    if doubt and "\0" not in text:
        line = text.count("\n", 0, doubt.start()) + 1
        sample = excerpt(text[max(0, doubt.start() - 10) : doubt.end() + 10])
        raise InputError(
            f"{source.name} is not UTF-8, and as Windows-1252 its line {line} would read {sample}. Save it "
            "again as UTF-8, or name its encoding, as in prompts.encoding=cp1251, gbk, shift_jis or cp1252."
        )
    source.note("not UTF-8, so read as Windows-1252. prompts.encoding=NAME sets another encoding.")
    return text
