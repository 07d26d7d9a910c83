"""The golden model's weights as a checkpoint that transformers loads, and as its model."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.files import read_json, staged
from kimi_ref.model import Kimi
from kimi_ref.weights.config.write import release_like
from kimi_ref.weights.writing.writer import write_checkpoint

CLASSES = {
    "kimi-k2": "DeepseekV3ForCausalLM",
    "kimi-k2.5": "Kimi_K25ForConditionalGeneration",
    "kimi-linear": "KimiLinearForCausalLM",
}


def _absent_mechanisms(config: Config) -> list[str]:
    """transformers ignores the keys that would ask for these, and computes something else."""
    text, vision, kda, moe = config.text, config.vision, config.text.kda, config.text.moe
    release = release_like(config).release
    tail = tuple(range(text.layers - len(text.moe_layers), text.layers))
    asked = {
        release: release not in CLASSES,
        "SiTU": text.gating.kind != "silu",
        "attention residuals": text.block_size,
        "output gate on MLA": text.mla.output_gate,
        "RoPE beside KDA": kda and text.mla.rope,
        "MLA without RoPE, except beside KDA": not (kda or text.mla.rope),
        "bounded decay in KDA": kda and kda.gate_lower_bound is not None,
        "full-rank gate in KDA": kda and kda.full_rank_gate,
        "softmax router": moe and moe.scoring != "sigmoid",
        "latent experts": moe and moe.latent_width,
        "dense layer after an MoE layer": not kda and text.moe_layers != tail,
        "position table that is not square": vision and len(set(vision.table_size)) > 1,
        "bilinear position table": vision and vision.interpolation != "bicubic",
    }
    return [mechanism for mechanism, wanted in asked.items() if wanted]


def _dialect(document: dict[str, Any], config: Config) -> dict[str, Any]:
    """The released keys, and beside them those that transformers reads instead."""
    text, layers = document.get("text_config", document), range(config.text.layers)
    if config.text.kda:
        kinds = ["sparse" if n in config.text.moe_layers else "dense" for n in layers]
        return text | {"mlp_layer_types": kinds}
    return document if config.vision else text | {"model_type": "deepseek_v3"}


def write_dialect(model: Kimi, folder: Path) -> None:
    if absent := _absent_mechanisms(model.config):
        raise InputError(f"transformers: has no {absent[0]}")
    with staged(folder) as scratch:
        write_checkpoint(model, scratch, decoded=True)
        document = _dialect(read_json(scratch / "config.json"), model.config)
        (scratch / "config.json").write_text(json.dumps(document, indent=2) + "\n")


@contextmanager
def quiet() -> Iterator[None]:
    """No progress bars, and no advice on GPU kernels or on the released config keys."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def load_folder(folder: Path, config: Config, dtype: torch.dtype, **options: Any) -> nn.Module:
    """By a named class and from safetensors, so that none of the folder's own code can run."""
    import transformers

    read_json(folder / "config.json")
    network_class = getattr(transformers, CLASSES[release_like(config).release])
    if (moe := config.text.moe) and (moe.expert_width % 8 or config.text.width % 8):
        options.setdefault("experts_implementation", "eager")  # its default needs aligned rows
    options = {"attn_implementation": "sdpa"} | options
    try:
        with quiet():
            network, found = network_class.from_pretrained(
                folder,
                dtype=dtype,
                use_safetensors=True,
                local_files_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **options,
            )
    except Exception as error:  # its config checks, safetensors and torch each have their own kinds
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"{folder}: transformers cannot load it: {cause}") from error
    weights = network.state_dict()
    unset = [*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])]
    if unset := sorted(name for name in unset if weights[name].numel()):
        raise InputError(
            f"{folder}: transformers leaves {len(unset)} weights random, such as {unset[0]}. "
            "`kimi-ref synth --for transformers` shows the keys that it needs"
        )
    return network.eval().requires_grad_(False)


def to_transformers(model: Kimi, dtype: torch.dtype = torch.float32, **options: Any) -> nn.Module:
    """transformers' model with the golden model's weights. `options` go to `from_pretrained`."""
    with TemporaryDirectory(prefix="kimi-ref-") as scratch:
        write_dialect(model, folder := Path(scratch) / "checkpoint")
        return load_folder(folder, model.config, dtype, **options)
