"""The whole model: tower, projector, decoder and head, under the releases' own module paths."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from kimi_ref.common.op import Op
from kimi_ref.config import Config, InputError
from kimi_ref.text.cache import Cache
from kimi_ref.text.decoder import Decoder
from kimi_ref.text.layout import Layout, plan_layout
from kimi_ref.text.prompt import Prompt, merge_media, plan_prompt
from kimi_ref.vision.encoder import VisionTower
from kimi_ref.vision.geometry import Geometry, checked_grids, plan_geometry, token_counts
from kimi_ref.vision.projector import Projector


class Output(NamedTuple):
    logits: Tensor  # [B, T, vocabulary], T counted after media is inserted
    cache: Cache


class Plan(NamedTuple):
    """What follows from the inputs alone, before any weight is used."""

    layout: Layout
    prompt: Prompt | None  # None without media


class Kimi(nn.Module):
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
        # Follows every cast and move, even when the weights are kept elsewhere.
        self.like: Tensor
        self.register_buffer("like", torch.zeros(0), persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @property
    def device(self) -> torch.device:
        return self.like.device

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

    def plan_media(self, pixel_values: Tensor | None, grid_thws: Tensor | None) -> Geometry:
        if (vision := self.config.vision) is None:
            raise InputError("pixel_values: this model has no vision tower")
        if pixel_values is None or grid_thws is None:
            raise InputError("pixel_values and grid_thws: each needs the other")
        patches = sum(t * h * w for t, h, w in checked_grids(grid_thws, vision))
        expected = [patches, 3, vision.patch_size, vision.patch_size]
        if list(pixel_values.shape) != expected:
            raise InputError(
                f"pixel_values: grid_thws calls for shape {expected}, "
                f"but it is {list(pixel_values.shape)}"
            )
        return plan_geometry(grid_thws.to(self.device), vision, self.dtype)

    def encode_media(self, pixel_values: Tensor | None, grid_thws: Tensor | None) -> Tensor:
        """pixel_values [N, 3, P, P]; grid_thws [I, 3] -> features [M, D]"""
        geometry = self.plan_media(pixel_values, grid_thws)
        return self.projector(self.vision_tower(cast(Tensor, pixel_values).to(self.like), geometry))

    def _checked_tokens(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        """[B, ids]: the ids, or one channel of the embeddings that stand for them."""
        text = self.config.text
        if inputs_embeds is not None:
            if inputs_embeds.shape[2:] != (text.width,) or not inputs_embeds.numel():
                raise InputError(
                    f"inputs_embeds: expected shape [batch, tokens, {text.width}], "
                    f"got {list(inputs_embeds.shape)}"
                )
            return inputs_embeds[..., 0]
        ids = input_ids
        if (
            not isinstance(ids, Tensor)
            or ids.ndim != 2
            or not ids.numel()
            or ids.is_floating_point()
        ):
            raise InputError("input_ids: expected a tensor of integers [batch, tokens]")
        if not 0 <= int(ids.min()) <= int(ids.max()) < text.vocab_size:
            raise InputError(
                f"input_ids: ids run from {int(ids.min())} to {int(ids.max())}, "
                f"out of range for a vocabulary of {text.vocab_size}"
            )
        return ids

    def plan(
        self,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        grid_thws: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Plan:
        tokens = self._checked_tokens(input_ids, inputs_embeds)
        real = torch.ones(tokens.shape, dtype=torch.bool, device=self.device)
        if attention_mask is not None:
            cached = cache.layout.sequences.shape[1] if cache else 0
            if attention_mask.shape not in (real.shape, (len(real), cached + real.shape[1])):
                raise InputError(
                    f"attention_mask: expected shape {list(real.shape)}, "
                    f"but got {list(attention_mask.shape)}"
                )
            if (attention_mask != attention_mask.bool()).any():
                raise InputError("attention_mask: expected 1 on tokens and 0 on padding")
            real = attention_mask[:, -real.shape[1] :].to(real)
        prompt = None
        if self.config.vision and grid_thws is not None and inputs_embeds is None:
            counts = token_counts(grid_thws, self.config.vision)
            prompt = plan_prompt(tokens.to(self.device).long(), real, counts, self.config)
            if cu_seqlens is not None and cu_seqlens[-1] == real.shape[1]:  # counted in ids
                cu_seqlens = nn.functional.pad(prompt.ends[0], (1, 0))[cu_seqlens.long()]
            real = prompt.real
        positions = None if position_ids is None else position_ids.to(self.device)
        return Plan(
            plan_layout(real, positions, cu_seqlens, cache.layout if cache else None), prompt
        )

    def embed(self, input_ids: Tensor, prompt: Prompt | None, features: Tensor | None) -> Tensor:
        """input_ids [B, ids]; features [M, D] -> [B, T, D]"""
        x = self.decoder.embed_tokens(input_ids.to(self.device, torch.long))
        return x if prompt is None else self.merge(x, features, prompt.source)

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
        """`inputs_embeds` [B, T, D] stands for the ids and the media together.

        `logit_positions` [P] or [B, P] keeps only those tokens' logits.
        """
        layout, prompt = self.plan(
            input_ids, inputs_embeds, grid_thws, attention_mask, position_ids, cu_seqlens, cache
        )
        if inputs_embeds is None:
            media = pixel_values is not None or grid_thws is not None
            features = self.encode_media(pixel_values, grid_thws) if media else None
            inputs_embeds = self.embed(cast(Tensor, input_ids), prompt, features)
        hidden, cache = self.decoder(inputs_embeds.to(self.like), layout, cache)
        if logit_positions is not None:
            if (
                (logit_positions < -(length := hidden.shape[1])) | (logit_positions >= length)
            ).any():
                raise InputError(f"logit_positions: out of range for {length} tokens")
            hidden = hidden[torch.arange(len(hidden))[:, None], logit_positions]
        return Output(self.head(hidden), cache)

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor | None = None,
        max_new_tokens: int = 16,
        eos_token_id: int | None = None,
        **inputs: Any,
    ) -> Tensor:
        """Greedy continuations [sequences, new tokens]. One that has ended repeats its eos."""
        planned = {name: value for name, value in inputs.items() if name != "pixel_values"}
        layout = self.plan(input_ids, **planned).layout
        count = 1 if layout.cu_seqlens is None else len(layout.cu_seqlens) - 1
        new = layout.sequences[:, None, -layout.positions.shape[1] :]
        mine = new == torch.arange(count, device=self.device)[:, None]
        if not mine.any(-1).all():
            raise InputError("generate: every sequence needs a token that is not padding")
        last = (mine * torch.arange(mine.shape[-1], device=self.device)).amax(-1)  # [B, count]
        positions = layout.positions.gather(1, last)
        one_each = None if layout.cu_seqlens is None else torch.arange(count + 1)
        logits, cache = self(input_ids, logit_positions=last, **inputs)
        tokens = [last[..., None][..., :0]]
        ended = torch.zeros_like(last, dtype=torch.bool)
        for step in range(1, max_new_tokens + 1):
            token = logits.argmax(-1).masked_fill(ended, eos_token_id or 0)
            tokens.append(token[..., None])
            ended = token == (-1 if eos_token_id is None else eos_token_id)
            if step == max_new_tokens or ended.all():
                break
            logits, cache = self(
                token, cache=cache, position_ids=positions + step, cu_seqlens=one_each
            )
        return torch.cat(tokens, dim=-1).flatten(0, 1)
