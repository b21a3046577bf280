"""`nox -s fuzz`. Put the input that it reports in `found/`, where the tests replay it."""

import json
import random
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["orca_trio"]):
    from tests.backends.damage import damaged, places
    from tests.fuzz import target
    from tests.replay.wire import WRONG, line


def mutate(data, max_size, seed):
    """Random bytes are rarely JSON, so most changes are to one field or one line."""
    dice, lines = random.Random(seed), data[2:].splitlines(keepends=True)
    if dice.random() < 0.3 or not lines:
        return atheris.Mutate(data, max_size)
    index = dice.randrange(len(lines))
    if dice.random() < 0.3:
        lines.insert(dice.randrange(len(lines)), lines.pop(index) * dice.randrange(3))
    else:
        lines[index] = with_a_wrong_field(lines[index], dice)
    return (data[:2] + b"".join(lines))[:max_size]


def with_a_wrong_field(text, dice):
    try:
        message = json.loads(text)
        return line(damaged(message, dice.choice(list(places(message))), dice.choice(WRONG)))
    except (ValueError, TypeError, IndexError, RecursionError):
        return text


if __name__ == "__main__":
    for number, seed in enumerate(target.seeds()):
        Path(sys.argv[1], f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, target.check, custom_mutator=mutate)
    atheris.Fuzz()
