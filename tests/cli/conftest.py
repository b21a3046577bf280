import pytest

from tests.cli.running import Machine


@pytest.fixture
def machine(tmp_path):
    """Every test also shows that nothing is left alive."""
    machine = Machine(tmp_path)
    yield machine
    assert machine.leftovers() == []
