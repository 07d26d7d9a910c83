"""Handing vLLM ready patches: Kimi's image processors are a checkpoint's code, never run here."""

import hashlib
from typing import Any

import torch
from vllm.inputs.engine import mm_input, tokens_input
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange
from vllm.multimodal.processing import (
    BaseDummyInputsBuilder,
    BaseMultiModalProcessor,
    BaseProcessingInfo,
)

from kimi_ref.backends.serving import stand_ins
from kimi_ref.backends.serving.workload import Job


class _Info(BaseProcessingInfo):
    def get_supported_mm_limits(self) -> dict[str, None]:
        return {"image": None}

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Any) -> dict[str, int]:
        return {"image": seq_len}


def _never(*_: Any, **__: Any) -> Any:
    raise NotImplementedError("prompts arrive with their patches, so nothing is to be processed")


class _NoDummies(BaseDummyInputsBuilder):
    get_dummy_text = get_dummy_mm_data = _never


class _NoProcessor(BaseMultiModalProcessor):
    requires_tokenizer = False
    _get_mm_fields_config = _get_prompt_updates = _never


def skip_image_processors() -> None:
    register = MULTIMODAL_REGISTRY.register_processor(
        _NoProcessor, info=_Info, dummy_inputs=_NoDummies
    )
    any_model = register(type("AnyModel", (), {}))
    MULTIMODAL_REGISTRY._get_model_cls = lambda _: any_model


def engine_input(job: Job, model_config: Any) -> Any:
    """A prompt as vLLM's processors would have left it."""
    if not job.images:
        return tokens_input(job.prompt)
    stand_ins.USED.add("the image processor: it was given ready patches")
    grids = torch.tensor([image.grid for image in job.images])
    pixels = torch.cat([image.pixel_values for image in job.images]).to(model_config.dtype)
    stills_only = model_config.hf_config.model_type == "kimi_vl"
    name, stated = ("image_grid_hws", grids[:, 1:]) if stills_only else ("grid_thws", grids)
    fields = {
        "pixel_values": MultiModalFieldConfig.flat_from_sizes("image", grids.prod(1)),
        name: MultiModalFieldConfig.batched("image", keep_on_cpu=True),
    }
    items = MultiModalKwargsItems.from_hf_inputs({"pixel_values": pixels, name: stated}, fields)
    hashes = [
        f"{image.grid} {hashlib.sha256(image.pixel_values.float().numpy().tobytes()).hexdigest()}"
        for image in job.images
    ]
    places = [PlaceholderRange(offset=image.start, length=image.length) for image in job.images]
    return mm_input(job.prompt, items, {"image": hashes}, {"image": places})
