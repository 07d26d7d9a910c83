"""Named settings: where implementations disagree, and which form of the maths is run."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from kimi_ref.config import Config
from kimi_ref.errors import InputError


class Setting(NamedTuple):
    field: str  # its path in the config
    kind: type
    meaning: str


SETTINGS = {
    "latent_eps": Setting("text.mla.latent_eps", float, "eps of MLA's two latent norms"),
    "l2_eps": Setting("text.kda.l2_eps", float, "eps of KDA's L2 norm on q and k"),
    "index_eps": Setting("text.indexer.norm_eps", float, "eps of K3.1's index key norm"),
    "vision_eps": Setting("vision.norm_eps", float, "eps of the tower's norms"),
    "attend_across_items": Setting(
        "vision.attend_across_items", bool, "add the item mask to the scores, as K2.5's eager path"
    ),
    "excluded_score": Setting(
        "text.moe.excluded_score", float, "score of experts outside the chosen groups"
    ),
    "bias_in_weights": Setting(
        "text.moe.bias_in_weights", bool, "weigh experts by biased scores, as Kimi-Linear's code"
    ),
    "zero_pad_embeddings": Setting(
        "zero_pad_embeddings", bool, "zero the pad token's embedding in prompts with media"
    ),
    "absorbed_mla": Setting("text.mla.absorbed", bool, "compute MLA in its absorbed form"),
    "definitions": Setting("definitions", bool, "run the defining forms, not the tuned ones"),
}


def replace_field(owner: Any, path: str, value: Any) -> Any:
    """A copy of a config with the field at a dotted path replaced, if it has that mechanism."""
    name, _, rest = path.partition(".")
    if owner is None:
        return None
    return replace(
        owner, **{name: replace_field(getattr(owner, name), rest, value) if rest else value}
    )


def apply_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """A setting of a mechanism that the model lacks does nothing, so one set fits an engine."""
    for name, value in settings.items():
        if name not in SETTINGS:
            raise InputError(f"{name}: no such setting; there are {', '.join(SETTINGS)}")
        if SETTINGS[name].kind is bool:
            valid, expected = isinstance(value, bool), "true or false"
        elif name.endswith("eps"):
            valid = type(value) in (int, float) and 0 <= value < math.inf
            expected = "a number that is not negative"
        else:
            valid, expected = type(value) in (int, float) and value < math.inf, "a number or -inf"
        if not valid:
            raise InputError(f"{name}: expected {expected}, got {value!r}")
        config = replace_field(config, SETTINGS[name].field, value)
    return config
