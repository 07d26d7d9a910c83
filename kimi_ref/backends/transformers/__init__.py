"""Hugging Face transformers' own classes for K2, K2.5 and Kimi-Linear."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kimi_ref.backends.base import Backend, Capabilities, Options, refuse_other_inputs
from kimi_ref.backends.deviation import embedded_pads
from kimi_ref.backends.recording import record
from kimi_ref.backends.transformers.loading import (
    CLASSES,
    load_folder,
    quiet,
    to_transformers,
    write_dialect,
)
from kimi_ref.backends.transformers.taps import cache_taps, name_map
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.dumps.training import GRAD, is_of_training
from kimi_ref.parity.run.case import Case, plan_case
from kimi_ref.parity.run.reloading import with_weights
from kimi_ref.parity.run.taps import tap_table
from kimi_ref.weights.loading.loader import adapter_of, origin_of

__all__ = ["to_transformers"]

_PRECISIONS = ("float32", "bfloat16", "float16")  # its float64 still computes much in float32


class TransformersBackend(Backend):
    name = "transformers"
    packages = ("transformers",)
    releases = tuple(CLASSES)
    deviations = (embedded_pads("kimi-k2.5"),)

    def __init__(
        self,
        model: Kimi,
        artifact: Path | None = None,
        options: Options | None = None,
        **loading: Any,
    ) -> None:
        """An artifact is a checkpoint folder. `loading` goes to `from_pretrained`."""
        super().__init__(model, artifact, options)
        self.precision = precision = self.options.precision or "float32"
        if precision not in _PRECISIONS:
            raise InputError(f"precision: transformers runs in {', '.join(_PRECISIONS)}")
        # PEFT applies an adapter itself, to the weights without it.
        adapter, origin = None if artifact else adapter_of(model), origin_of(model)
        base = (
            with_weights(model, replace(origin, weights=adapter.base))
            if adapter and origin
            else model
        )
        self.network: Any = (
            load_folder(artifact, model.config, getattr(torch, precision), **loading)
            if artifact
            else to_transformers(base, getattr(torch, precision), **loading)
        )
        self._names = name_map(self.network, model)
        if adapter:
            from peft import PeftModel

            PeftModel.from_pretrained(self.network, str(adapter.folder), is_trainable=True).eval()
        self._trained = [x for x in self.network.parameters() if x.requires_grad or not adapter]
        media = model.config.vision is not None
        self.capabilities = Capabilities(
            images=media,
            clips=media,
            batches=True,
            padding=True,
            steps=True,
            chunks=True,
            positions=True,
            gradients=True,
        )

    @classmethod
    def write_checkpoint(cls, model: Kimi, folder: Path) -> None:
        write_dialect(model, folder)

    def weights(self) -> Mapping[str, Tensor] | None:
        return self.network.state_dict() if self.artifact else None

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        refuse_other_inputs(self.name, inputs, "position_ids", "labels")
        trains = "labels" in inputs
        self.network.zero_grad()
        for parameter in self._trained:
            parameter.requires_grad_(trains)
        case = plan_case(self.model, {n: x for n, x in inputs.items() if n != "labels"})
        grids = torch.tensor(case.grids).view(-1, 3).long()
        # Whether each patch, and each media token, is of a clip.
        clip = {
            "patches": (grids[:, 0] > 1).repeat_interleave(grids.prod(1)),
            "merged": (grids[:, 0] > 1).repeat_interleave(torch.tensor(case.counts).long()),
        }
        caches: dict[str, Tensor] = {}
        recording = record(self.network, taps="all", names=self._names, gradients=trains)
        with quiet(), torch.set_grad_enabled(trains), recording as recorded:
            if case.rows:
                media = self._media(case, grids, clip["patches"])
                caches = self._text(case, media, clip["merged"], inputs.get("labels"))
            else:
                self.network.model.get_image_features(
                    case.inputs["pixel_values"].to(self.network.dtype), grids
                )
                clip = {rows: torch.zeros_like(flags) for rows, flags in clip.items()}
        taps = {name: recorded[name] for name in recorded if is_of_training(name)}
        for tap in tap_table(self.model.config).values():
            for name in filter(recorded.__contains__, (tap.name, tap.name + GRAD)):
                if tap.rows in clip:  # the stills ran first: restore the order
                    computed = clip[tap.rows].long().argsort(stable=True)
                    taps[name] = recorded[name].reshape(-1, *tap.shape)[computed.argsort()]
                else:
                    taps[name] = recorded[name].reshape(
                        len(case.inputs["input_ids"]), -1, *tap.shape
                    )
        return taps | caches

    def _media(self, case: Case, grids: Tensor, of_clip: Tensor) -> dict[str, Tensor]:
        """Stills and clips are separate arguments, and the stills run first."""
        if not case.grids:
            return {}
        pixels, clips = case.inputs["pixel_values"].to(self.network.dtype), grids[:, 0] > 1
        media = {
            "pixel_values": pixels[~of_clip],
            "image_grid_thw": grids[~clips],
            "pixel_values_videos": pixels[of_clip],
            "video_grid_thw": grids[clips],
        }
        return {name: value for name, value in media.items() if len(value)}

    def _text(
        self, case: Case, media: dict[str, Tensor], of_clip: Tensor, labels: Tensor | None
    ) -> dict[str, Tensor]:
        """Run every step, and return the cache's taps. With labels, run a training step."""
        assert case.rows
        ids, real, cache = case.inputs["input_ids"].clone(), case.rows.real.cpu(), None
        if media:
            placeholders = ids == self.network.config.image_token_id
            if placeholders[:, case.rows.passes[0]].sum() != len(of_clip):
                raise InputError(
                    "input_ids: transformers needs one placeholder per media token, in the prefill"
                )
            ids[placeholders] = ids[placeholders].where(
                ~of_clip, self.network.config.video_token_id
            )
        if labels is not None:
            given = {"attention_mask": real.long(), "position_ids": case.rows.positions.cpu()}
            self.network(ids, labels=labels, use_cache=False, **given, **media).loss.backward()
            return {}
        for step in case.rows.passes:
            cache = self.network(
                input_ids=ids[:, step],
                attention_mask=real[:, : step.stop].long(),
                position_ids=case.rows.positions[:, step].cpu(),
                cache=cache,
                use_cache=True,
                **({} if step.start else media),
            ).cache
        # What a cache holds after padding on the right is each implementation's own choice.
        return cache_taps(cache, self.model) if real[:, -1].all() else {}
