"""`pytest -m parity --kimi-artifacts=DIR`: each dump and artifact in DIR becomes a test.

Every pytest run on the machine loads this module, so it imports the rest only when asked to.
"""

import argparse
from collections.abc import Generator

import pytest

__all__: list[str] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kimi-ref", "parity with the Kimi golden model")
    group.addoption(
        "--kimi-artifacts",
        action="append",
        metavar="DIR",
        help="judge the dumps and artifacts in DIR against DIR/checkpoint",
    )
    group.addoption(
        "--kimi-failures",
        metavar="DIR",
        help="where an artifact's failing inputs are saved (default: a temporary folder)",
    )
    group.addoption(
        "--kimi-python",
        metavar="PATH",
        help="the interpreter of the environment that holds vLLM or SGLang",
    )


def _asks_for_artifacts_alone(options: argparse.Namespace) -> bool:
    """A port's own tests may not even import where kimi-ref is installed, and none is asked for."""
    given = getattr(options, "kimi_artifacts", None)
    return bool(given) and options.markexpr.strip() == "parity" and not options.file_or_dir


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, object, object]:
    try:
        return (yield)
    except Exception:
        if not _asks_for_artifacts_alone(early_config.known_args_namespace):
            raise
        return []


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "parity: judges a real backend, an artifact or a dump")
    if config.getoption("kimi_artifacts"):
        from kimi_ref.pytest_plugin.items import ParityRun

        if alone := _asks_for_artifacts_alone(config.option):
            config.args = []
        config.pluginmanager.register(ParityRun(config, alone))
