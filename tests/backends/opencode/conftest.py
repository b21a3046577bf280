"""The stand-in for `opencode serve`, as a fixture."""

import pytest

from orca_trio._wire.http import serve
from tests.backends.opencode.fake_server import FakeServer
from tests.support import is_alive


@pytest.fixture
async def fake(tmp_path, nursery):
    fake = FakeServer(tmp_path.resolve())
    fake.url = await nursery.start(serve, fake.handle)
    yield fake
    assert not any(map(is_alive, fake.pids))
