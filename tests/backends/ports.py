"""The golden model in float32 as a backend, for tests of `check` itself to break at will."""

from dataclasses import replace

import torch

import kimi_ref
from kimi_ref.backends import Backend, Capabilities
from kimi_ref.presets import get_preset
from kimi_ref.weights.loading.loader import build, origin_of

EVERYTHING = Capabilities(
    images=True,
    clips=True,
    batches=True,
    padding=True,
    steps=True,
    chunks=True,
    positions=True,
    packing=True,
)


def one_layer(release="kimi-k2.5"):
    preset = get_preset(f"{release}-tiny")
    config = preset.config
    text = replace(config.text, layers=1, moe=None, moe_layers=())
    vision = config.vision and replace(config.vision, layers=1)
    return replace(preset, config=replace(config, text=text, vision=vision))


class Port(Backend):
    name = "port"
    packages = ("torch",)
    suffixes = (".port",)
    capabilities = EVERYTHING
    precision = "float32"

    def __init__(self, model, artifact=None, options=None, spoil=None):
        super().__init__(model, artifact, options)
        self.network = build(origin_of(model), model.config, torch.float32)
        self.spoil, self.seen = spoil, []

    def run(self, inputs):
        self.seen.append(inputs)
        taps = kimi_ref.trace(self.network, **inputs)
        if self.spoil:
            self.spoil(taps)
        return taps


class ShortPort(Port):
    """Goes wrong from its fourth token on."""

    name = "short-port"
    suffixes = (".short",)

    def run(self, inputs):
        taps = super().run(inputs)
        taps["logits"][:, 3:] *= 1.01
        return taps


class AbsentPort(Port):
    name = "absent-port"
    packages = ("kimi-ref-absent-runtime",)
    suffixes = (".absent",)


def register(folder):
    """Make `folder` hold an installed distribution whose entry points are these ports."""
    info = folder / "ports-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: ports\nVersion: 1.0\n")
    lines = [f"{port.name} = {__name__}:{port.__name__}" for port in (Port, ShortPort, AbsentPort)]
    lines += ["broken = kimi_ref_absent_module:Backend", "not-a-backend = json:loads"]
    (info / "entry_points.txt").write_text("\n".join(["[kimi_ref.backends]", *lines]))
    return folder
