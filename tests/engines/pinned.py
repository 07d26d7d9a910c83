"""The versions that the findings are about."""

import pytest

from kimi_ref.backends import check, get_backend
from kimi_ref.backends.registry import installed_version
from tests.export.small import needs

VERSIONS = {"mlx": "0.8.6", "mlx-lm": "0.32.2", "llamacpp": "0.3.38"}


def needs_pinned(name):
    needs(name)
    package = get_backend(name).packages[0]
    if installed_version(package) != VERSIONS[name]:
        pytest.skip(f"this is a finding about {package} {VERSIONS[name]}")


def check_alone(model, name, deviation, **options):
    """`check` with every known deviation undone but one, of which the judge is told nothing."""
    needs_pinned(name)
    others = {known.name for known in get_backend(name).deviations} - {deviation}
    return check(model, name, correct=others, **options)
