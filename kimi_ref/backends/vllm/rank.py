"""What runs in each of vLLM's workers, as a worker extension."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from kimi_ref.backends.recording import record
from kimi_ref.backends.recording.vllm import request_number, runner_locals
from kimi_ref.backends.serving import stand_ins
from kimi_ref.backends.serving.workload import Job
from kimi_ref.backends.vllm.media import skip_image_processors

RELEASED_LATENT_EPS = 1e-6

skip_image_processors()  # a rank that is spawned starts from this import


def _dictated(logits: Tensor, jobs: list[Job]) -> Tensor:
    """Logits from which greedy sampling takes each request's answer."""
    batch = runner_locals()["input_batch"]
    counts = batch.cu_num_logits.diff().tolist()
    owners = [
        name for name, count in zip(batch.req_ids, counts, strict=False) for _ in range(count)
    ]
    positions = batch.positions[batch.logits_indices].tolist()
    dictated = torch.zeros_like(logits)
    for row, (name, position) in enumerate(zip(owners, positions, strict=True)):
        dictated[row, jobs[int(request_number(name))].token_after(position)] = 1
    return dictated


class VllmRank:
    """vLLM adds these methods to its worker, hence their prefix."""

    model_runner: Any
    rank: int

    def kimi_ref_correct(self, corrections: list[str]) -> None:
        if "latent-eps" not in corrections:
            return
        for path, module in self.model_runner.get_model().named_modules():
            if path.endswith(("q_a_layernorm", "kv_a_layernorm")):
                module.variance_epsilon = RELEASED_LATENT_EPS
            elif hasattr(module, "kv_a_layernorm") and hasattr(module, "rms_norm_eps"):
                module.rms_norm_eps = RELEASED_LATENT_EPS  # K3 fuses the two norms

    def kimi_ref_start(self, ids: list[list[int]], trace: str) -> None:
        model, jobs = self.model_runner.get_model(), [Job(tokens, []) for tokens in ids]
        with torch.inference_mode():
            for cache in self.model_runner.kv_caches:
                for part in [cache] if isinstance(cache, Tensor) else cache:
                    part.zero_()
        computed = model.compute_logits
        self._kimi_ref_hooks = hooks = ExitStack()
        hooks.enter_context(
            mock.patch.object(model, "compute_logits", lambda x: _dictated(computed(x), jobs))
        )
        if self.rank == 0:  # the mapped taps are whole on every rank
            hooks.enter_context(record(model, trace))

    def kimi_ref_stop(self) -> list[str]:
        self._kimi_ref_hooks.close()
        return sorted(stand_ins.USED)
