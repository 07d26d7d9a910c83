"""Runs in NeMo Automodel's environment: its own model classes, loss and names, on one device."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from kimi_ref.backends.interpreter import interpret_triton
from kimi_ref.backends.recording import record
from kimi_ref.backends.serving.worker import Setup


def _network(document: dict[str, Any], precision: str) -> Any:
    from nemo_automodel.components.models.common import BackendConfig
    from nemo_automodel.components.models.kimi_k3.config import KimiK3Config
    from nemo_automodel.components.models.kimi_k3.multimodal import KimiK3ForConditionalGeneration
    from nemo_automodel.components.models.kimi_linear.config import KimiLinear48BConfig
    from nemo_automodel.components.models.kimi_linear.model import KimiLinear48BForCausalLM

    backend, typed = (
        BackendConfig(dispatcher="torch"),
        {"torch_dtype": precision, "dtype": precision},
    )
    if "text_config" in document:
        document["text_config"] |= typed
        config = KimiK3Config(**document | typed)
        if not torch.cuda.is_available():  # its tower asks for FlashAttention
            config.vision_config._attn_implementation = "eager"
        return KimiK3ForConditionalGeneration(config, backend=backend)
    return KimiLinear48BForCausalLM(KimiLinear48BConfig(**document | typed), backend=backend)


class Trainer:
    def __init__(self, setup: Setup) -> None:
        if setup.interpreted:
            interpret_triton()
            torch.compiler.set_stance("force_eager")
        folder, self.device = Path(setup.checkpoint), "cpu" if setup.interpreted else "cuda"
        self.network = _network(json.loads((folder / "config.json").read_text()), setup.precision)
        stored = {
            n: x for f in sorted(folder.glob("*.safetensors")) for n, x in load_file(f).items()
        }
        own = self.network.state_dict()
        weights = self.network.state_dict_adapter.from_hf(stored)
        self.network.load_state_dict({n: weights[n].view_as(x) for n, x in own.items()})
        self.network.to(self.device).train()

    def step(self, inputs: Mapping[str, Tensor], trace: Path) -> None:
        from nemo_automodel.components.loss.masked_ce import MaskedCrossEntropy

        given = {name: x.to(self.device) for name, x in inputs.items()}
        labels = given.get("labels") if "pixel_values" in given else given.pop("labels", None)
        if "cu_seqlens" in given:  # as its collators pass them
            places = torch.arange(given["input_ids"].shape[1], device=self.device)
            documents = torch.bucketize(places, given["cu_seqlens"], right=True)[None]
            given |= {"packed_token_indices": places, "attention_mask": documents}
            given["cu_seqlens"] = given["cu_seqlens"].int()
        self.network.zero_grad()
        with record(self.network, trace, gradients=labels is not None) as recording:
            output = self.network(**given)
            if labels is not None and (loss := output.loss) is None:  # its recipes' own way
                shifted = F.pad(labels[:, 1:], (0, 1), value=-100)
                count = int((shifted >= 0).sum())
                loss = MaskedCrossEntropy()(output.logits, shifted, num_label_tokens=count)
                recording.add("shift_labels", shifted)
                recording.add("loss", loss)
            if labels is not None:
                loss.backward()
