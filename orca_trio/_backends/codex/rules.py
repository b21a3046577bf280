"""The rules by which a project forbids commands.

Codex loads a project's rules only along with all the rest, so those of one that is not trusted are
read here. A rules file is Starlark, and the calls in it that have literal arguments are Python too.
"""

from __future__ import annotations

import ast
import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress

import attrs

_OPERATORS = "();<>|&\n"
_SHELLS = ("sh", "bash", "zsh")


@attrs.frozen
class PrefixRule:
    """Stops the commands that begin with certain words."""

    pattern: tuple[tuple[str, ...], ...]
    """What each of those words may be."""
    only_asks: bool
    """Whether `on_approval` may allow them."""

    def matches(self, words: list[str]) -> bool:
        """Whether it covers one simple command, with its program named by a path or not."""
        if len(words) < len(self.pattern):
            return False
        first, *rest = self.pattern
        named = words[0] in first or os.path.basename(words[0]) in first
        return named and all(word in any_of for word, any_of in zip(words[1:], rest, strict=False))


def parse_rules(text: str) -> Iterator[PrefixRule]:
    """The rules in a file that forbid a command or ask about it. Those that allow are dropped."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "prefix_rule":
            with suppress(ValueError, TypeError, KeyError):
                nodes = dict(zip(("pattern", "decision"), node.args, strict=False))
                nodes |= {keyword.arg or "": keyword.value for keyword in node.keywords}
                words, decision = (ast.literal_eval(nodes[key]) for key in ("pattern", "decision"))
                pattern = tuple((word,) if isinstance(word, str) else tuple(word) for word in words)
                if pattern and decision in ("forbidden", "prompt"):
                    yield PrefixRule(pattern, only_asks=decision == "prompt")


def breaks_a_rule(script: str, rules: Iterable[PrefixRule]) -> bool:
    """Whether any command in a script is covered. Like Codex, this goes by the words alone."""
    return any(rule.matches(words) for rule in rules for words in _simple_commands(script))


def _simple_commands(script: str) -> Iterator[list[str]]:
    lexer = shlex.shlex(script, posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    commands: list[list[str]] = [[]]
    with suppress(ValueError):  # what came before an open quote still counts
        for word in lexer:
            if word and not word.strip(_OPERATORS):
                commands.append([])
            elif commands[-1] or "=" not in word:
                commands[-1].append(word)
    for words in commands:
        yield words
        if len(words) > 2 and os.path.basename(words[0]) in _SHELLS and words[1] in ("-c", "-lc"):
            yield from _simple_commands(words[2])
