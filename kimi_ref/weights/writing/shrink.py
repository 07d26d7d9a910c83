"""A preset at its own widths, but with fewer layers, experts or vocabulary entries."""

from dataclasses import replace

from kimi_ref.errors import InputError
from kimi_ref.presets import Preset


def _at_most(name: str, asked: int | None, most: int, least: int = 1) -> int:
    if asked is not None and not least <= asked <= most:
        raise InputError(f"{name}: expected {least} to {most}, got {asked}")
    return most if asked is None else asked


def shrink(
    preset: Preset,
    layers: int | None = None,
    experts: int | None = None,
    vision_layers: int | None = None,
    vocab: int | None = None,
) -> Preset:
    """Keep the first of each. Special tokens that no longer fit move to the vocabulary's end."""
    config, text, vision = preset.config, preset.config.text, preset.config.vision
    count = _at_most("layers", layers, text.layers)
    vocab = _at_most("vocab", vocab, text.vocab_size, least=8)
    if moe := text.moe:
        experts = _at_most("experts", experts, moe.experts)
        moe = replace(moe, experts=experts, top_k=min(moe.top_k, experts))
    if vision:
        vision = replace(vision, layers=_at_most("vision layers", vision_layers, vision.layers))
    elif vision_layers is not None:
        raise InputError(f"vision layers: {preset.release} has no vision tower")
    text = replace(
        text,
        vocab_size=vocab,
        layers=count,
        kda_layers=tuple(n for n in text.kda_layers if n < count),
        sparse_layers=tuple(n for n in text.sparse_layers if n < count),
        moe=moe,
        moe_layers=tuple(n for n in text.moe_layers if n < count),
    )
    config = replace(
        config,
        text=text,
        vision=vision,
        media_token_id=config.media_token_id and min(config.media_token_id, vocab - 3),
        pad_token_id=config.pad_token_id and min(config.pad_token_id, vocab - 1),
    )
    return replace(preset, config=config)
