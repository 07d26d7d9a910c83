"""Models, inputs and dumps that the judge's tests share."""

from functools import cache

import torch

import kimi_ref
from kimi_ref.parity.dumps.inputs import INPUTS
from kimi_ref.parity.probes.combined import probing_inputs

LAYER = "language_model.model.layers.{}".format


@cache
def model(release="kimi-k3", precision="float64", **settings):
    return kimi_ref.load(f"{release}-tiny", getattr(torch, precision), **settings)


def ids(length=24, batch=1, seed=0):
    return torch.randint(250, (batch, length), generator=torch.Generator().manual_seed(seed))


@cache
def _probed(release, precision, taps):
    port = model(release, precision)
    return kimi_ref.trace(port, taps, **probing_inputs(port.config))


def probed(release="kimi-k3", precision="float32", taps="standard"):
    """An honest run on the probing set, free to alter."""
    return {name: value.clone() for name, value in _probed(release, precision, taps).items()}


def only(dump, *taps):
    return {name: value for name, value in dump.items() if name in INPUTS or name in taps}
