"""`check ... nemo`: gives the trainer each batch, and reads back what it recorded."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kimi_ref.backends.base import Capabilities, Options, refuse_other_inputs
from kimi_ref.backends.deviation import Deviation
from kimi_ref.backends.serving.backend import ServingBackend
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.vision.geometry import token_counts


class NeMo(ServingBackend):
    name = "nemo"
    packages = ("nemo_automodel",)
    releases = ("kimi-linear", "kimi-k3")
    deviations = (
        Deviation(
            "bias-in-weights",
            ("kimi-linear",),
            "the router's bias enters the experts' weights, as in Moonshot's own Kimi-Linear code",
            lambda _: {"bias_in_weights": True},
        ),
        Deviation(
            "padding-side",
            ("kimi-k3",),
            "with media, right padding moves to the left, unless every row has some",
        ),
    )
    serves = False
    engine = "kimi_ref.backends.nemo.trainer:Trainer"
    precisions = ("bfloat16", "float32")
    tested = "0.7.0"

    def __init__(
        self, model: Kimi, artifact: Path | None = None, options: Options | None = None
    ) -> None:
        if options and options.ranks > 1:
            raise InputError("ranks: nemo runs on one; use `record` in a job of several")
        super().__init__(model, artifact, options)
        media = model.config.vision is not None
        self.capabilities = Capabilities(
            images=media, clips=media, batches=True, padding=True, packing=True, gradients=True
        )

    def fitted(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """It takes one placeholder for each picture, and cannot pack a row that has any."""
        found, config = dict(inputs), self.model.config
        if "grid_thws" not in inputs or not config.vision:
            return found
        ids, counts = (
            inputs["input_ids"],
            torch.tensor(token_counts(inputs["grid_thws"], config.vision)),
        )
        real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
        is_media, kept = ids.eq(config.media_token_id or 0), real.clone()
        if is_media.sum() > len(counts):
            kept[is_media] = torch.isin(torch.arange(int(counts.sum())), counts.cumsum(0) - 1)
        rows = [row[own] for row, own in zip(ids, kept, strict=True)]
        if (bounds := found.pop("cu_seqlens", None)) is not None:
            ends = kept[0].cumsum(0)[bounds[1:-1] - 1]
            rows = list(rows[0].tensor_split(ends.tolist()))
        left = real[:, -1].all() or "padding-side" in self.options.corrections
        side = "left" if left else "right"
        found["input_ids"] = pad_sequence(rows, True, config.pad_token_id or 0, side)
        found["attention_mask"] = pad_sequence(list(map(torch.ones_like, rows)), True, 0, side)
        return found

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        refuse_other_inputs(self.name, inputs, "cu_seqlens", "labels")
        self._load()
        asked, written = (Path(self._scratch.name) / f"{x}.safetensors" for x in ("in", "out"))
        save_file({name: x.contiguous() for name, x in inputs.items()}, asked)
        self._ask("step", inputs=str(asked), trace=str(written))
        return self.read(written)
