"""Reading which requests a forward pass of vLLM holds. It imports nothing of vLLM's."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.traffic import Segment


def is_vllm_model(module: nn.Module) -> bool:
    """A whole model, and not one of its parts."""
    from_vllm = any(cls.__module__.startswith("vllm.") for cls in type(module).__mro__)
    return from_vllm and hasattr(module, "compute_logits")


def names_for(model: Any) -> list[Any]:
    """The name map, with the states that this model returns for a drafter to read."""
    text = getattr(model, "language_model", model)
    decoder, path = text.model, "model" if text is model else "language_model.model"
    # K3 and Kimi-Linear leave the final norm to the head, which applies it to few rows.
    unnormed = getattr(text, "needs_norm_in_logits", None)
    last = f"{path}.norm.input" if unnormed else f"{path}.norm"
    drafter = {last: last} if unnormed is None else {"logits": last}
    # EAGLE-3 and DFlash read the stream before chosen layers. K3 can give them its mix instead.
    mixed = getattr(decoder, "use_attn_res", False) and decoder._aux_attn_res_stream
    for n, layer in enumerate(sorted(getattr(decoder, "aux_hidden_state_layers", ())), 1):
        if layer < len(decoder.layers):
            drafter[f"logits:{n}"] = f"{path}.layers.{layer}.{'input_layernorm.' * mixed}input"
    return ["vllm", drafter]


def runner_locals() -> Mapping[str, Any]:
    """Those of the runner's method that is calling the model. It hands the model no request ids."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("vllm."):
            found = frame.f_locals
            if "input_batch" in found and hasattr(found.get("self"), "req_states"):
                return found
    raise InputError(
        "traffic: vLLM's model runner is not calling this model, or its batch is not laid out as "
        "in 0.36. Give record a `traffic` of your own"
    )


def request_number(name: str) -> int | str:
    """`LLM` counts its requests, and the engine adds a random suffix."""
    number = name.partition("-")[0]
    return int(number) if number.isdecimal() else name


def _slots(runner: Any, index: int, count: int) -> Tensor | None:
    """Where a request's first tokens lie in the attention cache."""
    for n, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        if group.uses_slot_mapping:
            pages = runner.block_tables.block_tables[n].gpu[index].cpu().long()
            size, positions = runner.block_tables.block_sizes[n], torch.arange(count)
            return pages[positions // size] * size + positions % size
    return None


def segments(_: Mapping[str, Any]) -> list[Segment] | None:
    """The `traffic` of `record`."""
    caller = runner_locals()
    if caller.get("dummy_run", True):
        return None
    runner, batch = caller["self"], caller["input_batch"]
    edges, logits = batch.query_start_loc.tolist(), batch.cu_num_logits.diff().tolist()
    encoded = getattr(caller.get("scheduler_output"), "scheduled_encoder_inputs", {})
    pictures, found = [name for name, items in encoded.items() for _ in items], []
    for n, name in enumerate(batch.req_ids):
        index, rows = int(batch.idx_mapping_np[n]), slice(edges[n], edges[n + 1])
        start, fed = int(runner.req_states.num_computed_tokens.gpu[index]), batch.input_ids[rows]
        tokens = runner.req_states.all_token_ids.gpu[index, :start].tolist() + fed.tolist()
        slots: Any = _slots(runner, index, len(tokens))
        media = [place for place, owner in enumerate(pictures) if owner == name]
        found.append(
            Segment(request_number(name), start, len(fed), tokens, slots, logits[n], media)
        )
    return found
