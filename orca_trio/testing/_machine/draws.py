"""What Hypothesis chooses for the agent: its words, its commands, and where its output is cut.

Each is drawn as a plain string or number, so that the steps of a failure can be read, and pasted
into a test. The first of each list is the plainest, since shrinking moves towards it.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable

from hypothesis import strategies as st

from .._checks.scenario import Scenario, with_processes

# The text is the agent's whole answer, and often one argument of a stand-in's command line. So it
# has no NUL, begins with no dash, and has no space at its ends, which some agents trim.
_AWKWARD = (
    *(" ", "\n", "\n\n", "\r\n", "\r", "\t", "  ", " \n", '"', "'", "\\", "\\n", "\\u0041"),
    *("é", "e\u0301", "🐋", "\u2028", "\x85", "\ufeff", "\x1b[1m", "%s", "{0}", "$HOME", "<b>"),
    *(" a a a ", "\na\na\n", "\n```\n", "\n{}\n", "\nError: ", "\ndata: ", "\n[DONE]\n"),
)
_LOOKALIKES = ("0", "null", "{}", '"a"', '{"type": "error"}', "Error: none", "```\na\n```")
_middles = st.lists(
    st.sampled_from(_AWKWARD) | st.characters(codec="utf-8", min_codepoint=1), max_size=4
)
# About half of all the pieces at once soon shows a careless parser, and shrinks to the culprit.
_medleys = st.tuples(*(st.sampled_from(["", piece]) for piece in _AWKWARD))
texts = st.one_of(
    st.just("a"),
    (_middles | _medleys).map(lambda parts: f"a{''.join(parts)}z"),
    st.sampled_from((Scenario("answer").text, *_LOOKALIKES)),
)

paddings = st.sampled_from([0] * 14 + [5000, 70_000])
"""How many characters are added to the text: more than a small buffer, or than a pipe, holds."""

SIGN_OF_A_COMMAND = "42424"
"""What the first command prints. It is not in the command, so only running it can give it."""
commands = st.sampled_from(
    ["expr 40000 + 2424"] * 3 + ["false", "sleep 0.1", "seq 20000", "echo 'naïve \"🐋\"'"]
)

_CUT_PLACES = {
    "after each line": rb"(?<=\n)",
    "before each line break": rb"(?=\n)",
    "inside each wide character": rb"(?=[\x80-\xbf])",
    "after each backslash": rb"(?<=\\)",
    "every seven bytes": rb"(?s).{7}",
    "after each byte": rb"(?s).",
}
_MOST_CUTS_IN_A_READ = 4000
cuts = st.sampled_from([None, *_CUT_PLACES])


def scenario_of(kind: str, text: str, padding: int, command: str | None) -> Scenario:
    """The scenario for what was drawn. Only a kind that has a command gets one."""
    plain = with_processes(kind)  # type: ignore[arg-type]  # it checks the kind itself
    # The words are long, since a stand-in may pause after each, and numbered, so none is a repeat.
    words = (f" {number:04}{'x' * 994}é" for number in range(padding // 1000))
    return Scenario(plain.kind, text + "".join(words), plain.command and command)


def cutter(where: str) -> Callable[[bytes], list[bytes]]:
    """A function that cuts a read at those places. Going by content, it does so in every replay."""
    pattern = re.compile(_CUT_PLACES[where])

    def cut(data: bytes) -> list[bytes]:
        matches = itertools.islice(pattern.finditer(data), _MOST_CUTS_IN_A_READ)
        places = [0, *(match.end() for match in matches), len(data)]
        return [data[start:end] for start, end in itertools.pairwise(places) if start < end]

    return cut
