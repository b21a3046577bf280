"""One suite for the four real CLIs. Choose one with `-m "agents and codex"`."""

import pytest
import trio.testing

import orca_trio
from orca_trio.testing import ScriptedModel
from tests.support import processes_with

BACKENDS = ("claude", "codex", "opencode", "pi")


@pytest.fixture(params=[pytest.param(n, marks=getattr(pytest.mark, n)) for n in BACKENDS])
def name(request):
    return request.param


@pytest.fixture
async def model():
    """Every test also shows that nothing is left alive, and no configuration is changed."""
    async with ScriptedModel() as model:
        configuration = {path: path.read_bytes() for path in model.config_files}
        yield model
        assert [p.cmdline() for p in processes_with("HOME", str(model.home))] == []
        assert {path: path.read_bytes() for path in model.config_files} == configuration


@pytest.fixture
def clock():
    """Runs in real time, and can jump: a timeout then fires on an event, on any machine."""
    return trio.testing.MockClock(rate=1)


@pytest.fixture
def slow_clock():
    """Stretches the grace for an interrupt, after which a busy machine would lose the process."""
    return trio.testing.MockClock(rate=0.2)


@pytest.fixture
def agent(name, model):
    return getattr(orca_trio, name)(**model.options)
