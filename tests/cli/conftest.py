import os
from contextlib import suppress

import pytest

from tests.cli.running import Machine


@pytest.fixture
def machine(tmp_path):
    """Every test also shows that nothing is left alive."""
    machine = Machine(tmp_path)
    yield machine
    assert machine.leftovers() == []


@pytest.fixture
def full_pipe():
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writing, b"x" * 4096)
    os.set_blocking(writing, True)
    with open(writing, "w") as stream, open(reading):
        yield stream
