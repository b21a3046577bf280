import pytest

from .support import OPENERS


@pytest.fixture(params=OPENERS)
def kind(request):
    return request.param


@pytest.fixture
def open_store(kind):
    return OPENERS[kind]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "store"
