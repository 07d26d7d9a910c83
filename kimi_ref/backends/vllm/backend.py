"""vLLM, with its own scheduler, paged cache and model classes."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from kimi_ref.backends.base import Options
from kimi_ref.backends.deviation import Deviation, embedded_pads
from kimi_ref.backends.serving.backend import ServingBackend
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi

NO_SPARSE_MLA = "K3.1 needs a GPU: its indexer and its sparse attention are compiled kernels"


class Vllm(ServingBackend):
    name = "vllm"
    packages, tested = ("vllm",), "0.36.0"
    releases = ("kimi-vl", "kimi-k2", "kimi-k2.5", "kimi-linear", "kimi-k3", "kimi-k3.1")
    deviations = (
        embedded_pads("kimi-k2.5", "kimi-k3", "kimi-k3.1"),
        Deviation(
            "latent-eps",
            tuple(release for release in releases if release != "kimi-k2"),  # whose eps is 1e-6
            "MLA's latent norms use `rms_norm_eps`, not 1e-6",
        ),
    )
    # In float16 it divides the residual stream by the routed scale, so no layer's tap is ours.
    precisions = ("float32", "bfloat16")
    engine = "kimi_ref.backends.vllm.engine:VllmEngine"
    environment: ClassVar = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # we set the scheduler's budget
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # CUDA does not survive a fork
    }

    def __init__(
        self, model: Kimi, artifact: Path | None = None, options: Options | None = None
    ) -> None:
        super().__init__(model, artifact, options)
        if model.config.text.indexer:
            if self.interpreted:
                self.close()
                raise InputError(f"vllm: {NO_SPARSE_MLA}")
            self.declare = ("fp8-kv-cache",)  # its default for this release, index keys included
        vision = model.config.vision
        self.capabilities = replace(
            self.capabilities,
            images=vision is not None,
            clips=vision is not None and vision.max_frames > 1,
            drafts=True,
        )
