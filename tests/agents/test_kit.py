"""The built-in backends keep the same contract as anybody's adapter."""

import contextlib
import os

import pytest

import orca_trio
from orca_trio.testing import Scenario, ScriptedModel, check_backend
from orca_trio.testing._checks.rules import RULES_OF_ANY_RUN

pytestmark = pytest.mark.agents


def rules_for(name):
    """The whole check starts an agent some 60 times, so only Claude, the quickest, always gets it.

    Set ORCA_TRIO_WHOLE_KIT=1 for the others, of which OpenCode takes several minutes.
    """
    if name == "claude" or os.environ.get("ORCA_TRIO_WHOLE_KIT"):
        return None
    return [*RULES_OF_ANY_RUN, "sandbox"]


@pytest.mark.timeout(1200)
async def test_it_passes_check_backend(name):
    @contextlib.asynccontextmanager
    async def make_backend(scenario):
        async with ScriptedModel(*scenario.steps) as model:
            yield getattr(orca_trio, name)(**model.options)

    report = await check_backend(make_backend, scenarios=Scenario.FURTHER, only=rules_for(name))
    assert "sandbox" in report.checked, report
