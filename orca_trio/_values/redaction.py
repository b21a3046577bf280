"""Finds the credentials in a text, so that a mark can be put in their place.

There are two sources. The value of a secret variable is known, so it is found in each spelling that
a program may quote it in, and also where a cut has left only its start or its end. A credential
that is in no variable, such as one that a CLI quotes from its settings, is found by its look: the
label before it, its place in a URL, or its vendor's prefix.

Every search looks at the original text, and overlapping finds become one, so no mark can break up
what another search would have found. Each search takes time in proportion to the text.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple
from urllib.parse import quote, quote_plus, unquote

from .secrecy import secret_variables

REDACTED = "<redacted>"
"""The mark for a credential that is no variable's value."""
CUT_NOTE = " earlier bytes cut]\n"
"""How the line ends that stands before the tail of a command's output."""

_SHORTEST_SECRET = 8  # shorter values are settings, such as a token limit
_SHORTEST_KEY = 16
_SHORTEST_PART = 12  # a shorter start or end of a secret may well be an ordinary word
_SHORTEST_PART_AT_A_CUT = 4
_LONGEST_CUT_WORD = 256

_KEY_CHARACTERS = r"[\w+/=.~-]"
_WORD = re.compile(f"{_KEY_CHARACTERS}+")
_PATH_OR_URL = re.compile(r"(?:unix:path=|~|\.{0,2})/[A-Z.]?[a-z]+/|[a-z][a-z0-9+.-]{0,30}://")

_URL_LOGIN = re.compile(
    r""":\\?/\\?/(?:
        [^\s/:@"]{0,256}+ : (?!<|\d+/) ( [^\s@"]{1,256}+ (?:@[^\s@/"]{1,256}+(?=@)){0,4}+ )
        | ( [\w-]{20,256}+ )  # forges take a token as the user's name
    )@""",
    re.VERBOSE,
)
# Each is a pattern of its own, since one that starts with plain letters is found many times faster.
_VENDORS_KEYS = [
    re.compile(rf"{prefix}(?:(?<![A-Za-z0-9]{prefix})|(?<=\\n{prefix})){rest}")
    for prefix, rest in {
        "sk": r"(?:-|_live_|_test_)(?=[\w-]{0,64}\d)[\w-]{20,}",
        "gh": r"[pousr]_\w{30,}",
        "github_pat_": r"\w{30,}",
        "glpat-": r"[\w-]{20,}",
        "xox": r"[abeprs]-[\w-]{20,}",
        "AKIA": r"[A-Z0-9]{16}",
        "AIza": r"[\w-]{30,}",
        "hf_": r"[A-Za-z0-9]{30,}",
        "npm_": r"[A-Za-z0-9]{36,}",
        "eyJ": r"[\w-]{8,512}+\.eyJ[\w.-]{16,}",  # a JSON web token
    }.items()
]
_PRIVATE_KEY = re.compile(r"PRIVATE KEY-----(?:\s|\\[rn])*+((?:[\w+/=]{16,}+(?:\s|\\[rn])*+)++)")
_AFTER_A_LABEL = r"""
    \\{0,3} ["']? (?:\ provided)? (?: [ \t]{0,8} (?P<sign>[:=]) [ \t]{0,8} | \  ) (?:
        \s{0,32} \\{0,3} ["'] (?:bearer\ |basic\ )? (?P<quoted> [^\s"'\\$<{,)] [^\n"'\\]{5,}+ )
        | (?:bearer\ |basic\ |token\ )? (?P<bare> [^\s"'`\\$<>{}()\[\],;&]{8,}+ )
    )"""
_LABELS = (
    *("key", "token", "secret", "password", "passwd", "passphrase"),
    *("authorization", "_auth", "bearer", "cookie"),
)
_LABELLED = [re.compile(f"(?P<label>{label}){_AFTER_A_LABEL}", re.VERBOSE) for label in _LABELS]
# A plain "key" or "token" is as often a dictionary's or a parser's, unless one of these is first.
_QUALIFIER = re.compile(r"(?:api|access|secret|private|auth|bearer|refresh|session)[ _-]?$")
_ATTRIBUTE = re.compile(r"[a-z_]\w{0,15}(?:\.[A-Za-z_]\w{0,19})+|self\..+")


class MarkedSpan(NamedTuple):
    """A stretch of a text, and the mark that is to replace it."""

    start: int
    end: int
    mark: str


class Secrets:
    """The secret values in some environments, each with its variable's name as its mark."""

    def __init__(self, *environs: Mapping[str, str]) -> None:
        self._marks: dict[str, str] = {}
        self._marks_of_cut: dict[str, str] = {}
        for name, value in (variable for environ in environs for variable in environ.items()):
            if len(value) >= _SHORTEST_SECRET:
                for spelling, counts_if_cut in _spellings(name, value):
                    self._marks[spelling] = f"<{name}>"
                    if counts_if_cut:
                        self._marks_of_cut[spelling] = f"<{name}>"

    def find(self, text: str) -> list[MarkedSpan]:
        """Every credential in the text, known or not. They may overlap."""
        if len(text) < _SHORTEST_SECRET:
            return []
        return [*self.find_whole(text), *self._find_parts(text), *_recognised(text)]

    def find_whole(self, text: str) -> Iterator[MarkedSpan]:
        """Only the known values, where nothing of them is missing."""
        for secret, mark in self._marks.items():
            start = text.find(secret)
            while start >= 0:
                yield MarkedSpan(start, start + len(secret), mark)
                start = text.find(secret, start + len(secret))

    def _find_parts(self, text: str) -> Iterator[MarkedSpan]:
        _, note, tail = text[:100].partition(CUT_NOTE)
        for secret, mark in self._marks_of_cut.items():
            yield from (MarkedSpan(*span, mark) for span in _starts_of(secret, text))
            if secret[-_SHORTEST_PART:] in text:
                for start, end in _starts_of(secret[::-1], text[::-1]):
                    yield MarkedSpan(len(text) - end, len(text) - start, mark)
            for size in range(_SHORTEST_PART_AT_A_CUT, _SHORTEST_PART + 1) if note else ():
                if tail.startswith(secret[-size:]):
                    cut = text.index(note) + len(note)
                    yield MarkedSpan(cut, cut + len(secret[-size:]), mark)


def merged(spans: Iterable[MarkedSpan]) -> Iterator[MarkedSpan]:
    """In order, with those that overlap made one. The longest that has a name gives the mark."""
    group: list[MarkedSpan] = []
    end = 0
    for span in [*sorted(spans), None]:
        if group and (span is None or span.start >= end):
            best = max(group, key=lambda each: (each.mark != REDACTED, each.end - each.start))
            yield MarkedSpan(group[0].start, end, best.mark)
            group = []
        if span is not None:
            group.append(span)
            end = max(end, span.end)


def marked(text: str, spans: Iterable[MarkedSpan]) -> str:
    """The text with a mark in place of each span."""
    pieces, position = [], 0
    for start, end, mark in merged(spans):
        pieces += [text[position:start], mark]
        position = end
    return "".join([*pieces, text[position:]])


def start_of(text: str, limit: int) -> str:
    """At most `limit` characters, less any word that the cut goes through, which may be a key."""
    if len(text) <= limit:
        return text
    rest = _WORD.match(text[limit::-1], 0, min(limit // 2, _LONGEST_CUT_WORD))
    return text[: limit - len(rest[0]) + 1 if rest else limit]


def end_of(text: str, limit: int) -> str:
    """At most the last `limit` characters, less what `after_the_cut` takes."""
    return text if len(text) <= limit else after_the_cut(text[-limit:])


def after_the_cut(tail: str) -> str:
    """Text whose start is missing, less the broken line, or only the broken word of a long one.

    A key that has lost its label or its prefix to the cut could not be recognised.
    """
    if 0 <= (end := tail.find("\n", 0, 4 * _LONGEST_CUT_WORD)) < len(tail.rstrip()):
        return tail[end + 1 :]
    word = _WORD.match(tail, 0, _LONGEST_CUT_WORD)
    return tail[word.end() :] if word else tail


@functools.lru_cache(maxsize=1024)
def _spellings(name: str, value: str) -> tuple[tuple[str, bool], ...]:
    """How a variable's secret may be quoted, each with whether its start or end alone is secret."""
    name = name.partition(" #")[0]  # a name that was given several values has a number after it
    if not secret_variables({name: value}):
        return ()
    # Most of a path, a URL or a whole configuration is public, and has much in common with others.
    is_named_so = secret_variables({name: "x" * _SHORTEST_SECRET})
    is_all_secret = bool(is_named_so) and not _PATH_OR_URL.match(value)
    parts = dict.fromkeys((value, value.strip()), is_all_secret)
    parts |= dict.fromkeys(_credentials_in(value), True)
    parts |= dict.fromkeys(_lines_and_keys(value) if is_all_secret else (), True)
    return tuple(
        (spelling, counts_if_cut)
        for part, counts_if_cut in parts.items()
        if len(part) >= _SHORTEST_SECRET
        for spelling in set(_encodings(part))
    )


def _credentials_in(value: str) -> Iterator[str]:
    for start, end, _ in _recognised(value):
        # A test database's password is often a word, such as "postgres", that errors need too.
        if not re.fullmatch("[a-z]{1,11}", credential := value[start:end]):
            yield from (credential, unquote(credential))


def _lines_and_keys(value: str) -> Iterator[str]:
    """What a program that splits the value would be left with."""
    yield from (line.strip().strip("\"'") for line in value.splitlines())
    yield from (word for word in _WORD.findall(value) if _looks_generated(word, _SHORTEST_KEY))


def _encodings(text: str) -> Iterator[str]:
    as_json = json.dumps(text, ensure_ascii=False)[1:-1]
    yield from (text, as_json, json.dumps(text)[1:-1], json.dumps(as_json)[1:-1])
    yield from (as_json.replace("/", r"\/"), repr(text)[1:-1], repr(f'"{text}')[2:-1])
    data = text.encode(errors="replace")
    for in_a_url in (quote(data), quote(data, ""), quote(data, "!*'()"), quote_plus(data)):
        yield from (in_a_url, re.sub("%..", lambda escape: escape[0].lower(), in_a_url))


def _starts_of(secret: str, text: str) -> Iterator[tuple[int, int]]:
    """Where the text has the start of a secret, and then ends or goes on with no letter."""
    opening = secret[:_SHORTEST_PART]
    start = text.find(opening) if len(secret) > _SHORTEST_PART else -1
    while start >= 0:
        end, most = start + len(opening), min(len(text), start + len(secret))
        while end < most and text[end] == secret[end - start]:
            end += 1
        if end < start + len(secret) and not text[end : end + 1].isalnum():
            yield start, end
        start = text.find(opening, end)


def _recognised(text: str) -> Iterator[MarkedSpan]:
    """The credentials that can be told by their look."""
    for pattern in (_URL_LOGIN, _PRIVATE_KEY, *_VENDORS_KEYS):
        for found in pattern.finditer(text):
            yield MarkedSpan(*found.span(found.lastindex or 0), REDACTED)
    lower = text.encode("ascii", "replace").decode().lower()  # so each character keeps its place
    for pattern in _LABELLED:
        for found in pattern.finditer(lower):
            start, end = found.span("quoted" if found["quoted"] else "bare")
            value = text[start:end].rstrip(".:")
            if _is_a_credential(value, found, text):
                yield MarkedSpan(start, start + len(value), REDACTED)


def _is_a_credential(value: str, labelled: re.Match[str], text: str) -> bool:
    """Whether what follows a label is more than prose, a path, or code that fetches the secret."""
    label, (start, end) = labelled["label"], labelled.span("label")
    if _PATH_OR_URL.match(value) or text.startswith(("(", "["), labelled.end()):
        return False
    is_a_variable = text[start:end].isupper() and text[end] == "="
    if is_a_variable and len(value) >= _SHORTEST_KEY and "." not in value:
        return True
    qualified = _QUALIFIER.search(labelled.string, max(start - 10, 0), start)
    is_vague = label in ("key", "token", "cookie") and not qualified
    if not labelled["quoted"] and _ATTRIBUTE.fullmatch(value):
        return False
    if not labelled["sign"]:  # as in `--api-key VALUE`, or in a sentence
        return not is_vague and _looks_generated(value, _SHORTEST_KEY)
    if is_vague:
        return _looks_generated(value, _SHORTEST_KEY)
    if labelled["quoted"] and label.startswith("pass"):
        return True
    if labelled["quoted"]:
        return " " not in value and len(value) >= _SHORTEST_SECRET
    # A name in code has no hyphen, and one so long has underscores or capitals between its words.
    is_no_name = "-" in value or (value.isalpha() and value.islower())
    return _looks_generated(value) or (is_no_name and len(value) >= _SHORTEST_KEY)


def _looks_generated(word: str, shortest: int = _SHORTEST_SECRET) -> bool:
    if len(word) < shortest or " " in word:
        return False
    return bool(re.search(r"\d", word) and re.search("[A-Za-z]", word))
