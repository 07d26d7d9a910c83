import pytest

from tests.backends.ports import register


@pytest.fixture
def ports(tmp_path_factory, monkeypatch):
    """Another package's backends, installed through the entry point."""
    monkeypatch.syspath_prepend(register(tmp_path_factory.mktemp("site")))
