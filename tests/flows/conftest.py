import pytest

from tests.flows.support import make_project


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(make_project(folder))
    return folder
