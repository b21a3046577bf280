"""The built-in backends keep the same contract as anybody's adapter."""

import contextlib

import pytest

import orca_trio
from orca_trio.testing import ScriptedModel, check_backend

pytestmark = pytest.mark.agents


@pytest.mark.timeout(600)
async def test_it_passes_check_backend(name):
    @contextlib.asynccontextmanager
    async def make_backend(scenario):
        async with ScriptedModel(*scenario.steps) as model:
            yield getattr(orca_trio, name)(**model.options)

    await check_backend(make_backend)
