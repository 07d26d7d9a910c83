"""SGLang, through its own scheduler."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kimi_ref.backends.base import Options
from kimi_ref.backends.deviation import Deviation
from kimi_ref.backends.serving.backend import ServingBackend
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi

MIX_BLOCK = 1024  # the channels that SGLang's Triton kernel mixes at a time


class SGLang(ServingBackend):
    name = "sglang"
    packages, tested = ("sglang",), "1.0.1"
    engine = "kimi_ref.backends.sglang.engine:SGLangEngine"
    releases = ("kimi-vl", "kimi-k2", "kimi-k2.5", "kimi-linear", "kimi-k3", "kimi-k3.1")
    deviations = (
        Deviation(
            "latent-eps",
            ("kimi-vl", "kimi-k2.5", "kimi-linear", "kimi-k3", "kimi-k3.1"),  # K2's is 1e-6
            "MLA's latent norms use `rms_norm_eps`, not 1e-6",
            lambda config: {"latent_eps": config.text.norm_eps},
        ),
        Deviation(
            "decay-clamp",
            ("kimi-linear",),  # K3's bounded gate stays below the cap
            "KDA's prefill caps the decay within 16 tokens at 2^126, in small batches",
        ),
        Deviation(
            "routed-scale",
            ("kimi-linear",),
            "without a GPU, the routed experts lose `routed_scaling_factor`",
        ),
    )

    def __init__(
        self, model: Kimi, artifact: Path | None = None, options: Options | None = None
    ) -> None:
        super().__init__(model, artifact, options)
        text = model.config.text
        if text.indexer and self.interpreted:
            self.close()
            raise InputError(
                "sglang: K3.1 needs a GPU: SGLang chooses its sparse attention by the GPU's "
                "generation, and its indexer has no torch form"
            )
        if text.indexer:
            self.declare = ("fp8-kv-cache",)
        self.capabilities = replace(self.capabilities, drafts=True)

    def notes(self) -> Iterator[str]:
        yield from super().notes()
        text = self.model.config.text
        if text.block_size and text.width % MIX_BLOCK:
            yield (
                f"SGLang's residual mix leaves channels unwritten unless the width is a multiple "
                f"of {MIX_BLOCK:,}, and this one is {text.width:,}; kimi-k3-small fits"
            )
        if text.kda and self.precision == "float32":
            yield "SGLang's KDA prefill makes some products in bfloat16, so float32 fails there"
        if self.model.config.vision:
            yield "SGLang is given text only, so its tower is not judged"
