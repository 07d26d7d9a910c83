"""Known mistakes: changes applied to a model from outside, to plant a fault or to recognise one."""

from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.mistakes import (  # noqa: F401  (importing them fills the catalogue)
    attention,
    backward,
    gating,
    indexer,
    kda,
    kda_clamp,
    kda_state,
    moe,
    moe_ranks,
    norms,
    patches,
    residuals,
    rope,
    tower,
    traffic,
)
from kimi_ref.parity.mistakes.catalogue import BACKWARD_MISTAKES, MISTAKES, Mistake
from kimi_ref.parity.run.copies import independent_copy
from kimi_ref.weights.loading.loader import require_golden

__all__ = ["BACKWARD_MISTAKES", "MISTAKES", "Mistake", "plant"]


def plant(model: Kimi, name: str, at: str = "", value: float | None = None) -> Kimi:
    """A copy of the model that makes a known mistake. The two share nothing.

    Args:
        at: make it only in this module and below, such as "model.layers.2".
        value: the wrong constant, for a mistake that has one.
    """
    require_golden(model)
    if not (mistake := (MISTAKES | BACKWARD_MISTAKES).get(name)):
        raise InputError(f"{name}: no such mistake; see kimi_ref.parity.mistakes.MISTAKES")
    faulty = independent_copy(model)
    sites = mistake.sites(faulty, "", model.config)
    sites = [site for site in sites if not at or f"{site.path}.".startswith(f"{at}.")]
    if not sites:
        raise InputError(f"{name}: cannot be made in {at or 'this model'}")
    for site in sites:
        mistake.make(site, value)
    return faulty
