import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

quick = settings(
    max_examples=15,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("quick", quick)
settings.register_profile("thorough", quick, max_examples=300, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--forbid-skips", action="store_true", help="count a skip as a failure")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--forbid-skips"):
        report.outcome, report.longrepr = (
            "failed",
            f"skipped, which is forbidden: {report.longrepr}",
        )
    return report


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session")
def recordings():
    return Path(__file__).parent / "recordings"


@pytest.fixture(scope="session")
def cases():
    return Path(__file__).parent / "cases"


@pytest.fixture(scope="session")
def engines_python():
    """The interpreter of the environment with vLLM, SGLang and Triton."""
    python = Path(__file__).parents[1] / ".venv-engines/bin/python"
    if not python.exists():
        pytest.skip("the engines are absent; run scripts/setup-engines")
    return python


@pytest.fixture(scope="session")
def trainers_python():
    """The interpreter of the environment with NeMo Automodel."""
    python = Path(__file__).parents[1] / ".venv-trainers/bin/python"
    if not python.exists():
        pytest.skip("the trainers are absent; run scripts/setup-engines trainers")
    return python


@pytest.fixture(scope="session")
def released():
    """Released configs, tensor tables and real K3 bytes: other people's data, kept outside."""
    folder = Path(
        os.environ.get("KIMI_REF_RELEASED", Path(__file__).parents[2] / "shared/released")
    )
    if not folder.is_dir():
        pytest.skip("the released files are absent; point KIMI_REF_RELEASED at them")
    return folder
