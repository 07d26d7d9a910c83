from functools import cache

import pytest

from kimi_ref.export import export
from tests.export.small import small_model


@pytest.fixture(scope="session")
def k31():
    """K3.1 has every mechanism but RoPE and the plain residual."""
    return small_model("kimi-k3.1")


@pytest.fixture(scope="session")
def k31_export(k31, tmp_path_factory):
    @cache
    def exported(format):
        out = tmp_path_factory.mktemp(format) / "export"
        export(k31, out, format, taps=True, chunk=3, max_tokens=150, max_patches=512)
        return out

    return exported
