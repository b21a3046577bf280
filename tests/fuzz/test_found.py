"""The fuzzer's starting points, and every input with which it has found a fault."""

from pathlib import Path

import pytest

from tests.fuzz import target

FOUND = sorted(Path(__file__).parent.glob("found/*"))


@pytest.mark.parametrize(
    "data", [*target.seeds(), *(file.read_bytes() for file in FOUND)], ids=lambda data: len(data)
)
def test_it_holds(data):
    target.check(data)
