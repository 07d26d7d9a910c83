import json
import shutil
from functools import cache

import pytest

import kimi_ref


@pytest.fixture
def copied(recordings, tmp_path):
    """A recording's checkpoint, to damage."""
    return lambda release: shutil.copytree(recordings / release / "checkpoint", tmp_path / release)


@pytest.fixture(scope="session")
def recorded(recordings):
    """A recording's model. Tests share it, so they must not change it."""
    return cache(lambda release: kimi_ref.load(recordings / release / "checkpoint"))


@pytest.fixture(scope="session")
def document(recordings):
    return lambda release: json.loads((recordings / release / "checkpoint/config.json").read_text())
