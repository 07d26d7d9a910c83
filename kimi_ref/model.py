"""The whole model, from pixels and ids to logits:

    features = projector(vision_tower(pixel_values))
    x        = embed_tokens(input_ids), with the features in place of the media placeholders
    logits   = lm_head(decoder(x))

Its modules have the paths that they have in the releases' checkpoints.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from kimi_ref import generation, planning
from kimi_ref.common.op import Op, use_definitions
from kimi_ref.config import Config
from kimi_ref.text.cache import Cache
from kimi_ref.text.decoder import Decoder
from kimi_ref.text.prompt import Prompt, merge_media
from kimi_ref.vision.encoder import VisionTower
from kimi_ref.vision.projector import Projector


class Output(NamedTuple):
    logits: Tensor  # [B, T, vocabulary], where T counts the media's tokens too
    cache: Cache


class Kimi(nn.Module):
    like: Tensor  # empty, with the model's dtype and device even if its weights stay on disk

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        text: nn.Module = self
        if config.vision:
            self.vision_tower = VisionTower(config.vision)
            projector = Projector(config.vision, config.text.width)
            self.add_module(config.vision.projector_name, projector)
            self.merge = Op(merge_media)
            self.language_model = text = nn.Module()
        text.model = Decoder(config.text)
        text.lm_head = nn.Linear(config.text.width, config.text.vocab_size, bias=False)
        self.text_prefix = "language_model." if config.vision else ""
        self.register_buffer("like", torch.zeros(0), persistent=False)
        if config.definitions:
            use_definitions(self)

    def forward(
        self,
        input_ids: Tensor | None = None,
        *,
        pixel_values: Tensor | None = None,
        grid_thws: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: Cache | None = None,
        logit_positions: Tensor | None = None,
    ) -> Output:
        """The logits of the new tokens, and a cache from which a later call carries on.

        Args:
            input_ids: [B, ids], with a placeholder for each image or clip.
            pixel_values: [N, 3, P, P], the patches of all images and clips.
            grid_thws: [items, 3], the frames, rows and columns of patches in each.
            attention_mask: [B, ids], 1 on tokens and 0 on padding.
            inputs_embeds: [B, T, D], in place of the ids and the media.
            position_ids: [B, T]. By default, a token's position counts those before it.
            cu_seqlens: the bounds of the sequences that are packed in a batch of 1.
            cache: from the call before. It is not changed.
            logit_positions: [positions] or [B, positions], to get only those tokens' logits.
        """
        layout, prompt = self.plan(
            input_ids, inputs_embeds, grid_thws, attention_mask, position_ids, cu_seqlens, cache
        )
        if inputs_embeds is None:
            has_media = pixel_values is not None or grid_thws is not None
            features = self.encode_media(pixel_values, grid_thws) if has_media else None
            inputs_embeds = self.embed(cast(Tensor, input_ids), prompt, features)
        hidden, cache = self.decoder(inputs_embeds.to(self.like), layout, cache)
        logits = self.head(planning.at_positions(hidden, logit_positions))
        return Output(logits, cache)

    def encode_media(self, pixel_values: Tensor | None, grid_thws: Tensor | None) -> Tensor:
        """pixel_values [N, 3, P, P]; grid_thws [items, 3] -> features [M, D]"""
        geometry = self.plan_media(pixel_values, grid_thws)
        patches = cast(Tensor, pixel_values).to(self.like)
        return self.projector(self.vision_tower(patches, geometry))

    def embed(self, input_ids: Tensor, prompt: Prompt | None, features: Tensor | None) -> Tensor:
        """input_ids [B, ids]; features [M, D] -> x [B, T, D]"""
        x = self.decoder.embed_tokens(input_ids.to(self.device, torch.long))
        return x if prompt is None else self.merge(x, features, prompt.source)

    # Methods that hold no maths, and live in their own files.
    plan = planning.plan
    plan_media = planning.plan_media
    generate = generation.generate

    @property
    def decoder(self) -> Decoder:
        return cast(Decoder, self.get_submodule(f"{self.text_prefix}model"))

    @property
    def head(self) -> nn.Module:
        return self.get_submodule(f"{self.text_prefix}lm_head")

    @property
    def projector(self) -> nn.Module:
        assert self.config.vision
        return self.get_submodule(self.config.vision.projector_name)

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @property
    def device(self) -> torch.device:
        return self.like.device
