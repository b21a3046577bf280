import pytest

from tests.flows.support import make_project


@pytest.fixture
def project(tmp_path, monkeypatch, standing_guardian):
    monkeypatch.chdir(make_project(tmp_path))
    return tmp_path
