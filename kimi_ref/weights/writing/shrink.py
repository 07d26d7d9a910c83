"""A preset at its own widths, but with fewer layers, experts or vocabulary entries."""

from dataclasses import replace

from kimi_ref.config import Config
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
        if experts % moe.groups:
            raise InputError(f"experts: {experts} do not fill the router's {moe.groups} groups")
        eligible = experts // moe.groups * moe.top_groups
        moe = replace(moe, experts=experts, top_k=min(moe.top_k, eligible))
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
    media, pad = config.media_token_id, config.pad_token_id
    if max(media or 0, pad or 0) >= vocab:
        media, pad = media and min(media, vocab - 3), pad and min(pad, vocab - 1)
    config = replace(config, text=text, vision=vision, media_token_id=media, pad_token_id=pad)
    return replace(preset, config=config)


def _first_layers(config: Config) -> dict[str, int | None]:
    """Each mechanism that only some layers have -> the first such layer."""
    text = config.text
    firsts = {
        "KDA": text.kda_layers,
        "MLA": [n for n in range(text.layers) if n not in text.kda_layers],
        "the indexer": text.sparse_layers,
        "the experts": text.moe_layers,
        "a second block of attention residuals": range(text.layers)[text.block_size :]
        if text.block_size
        else (),
    }
    return {mechanism: min(layers, default=None) for mechanism, layers in firsts.items()}


def left_out(whole: Config, cut: Config) -> list[str]:
    """The mechanisms that a cut has lost, each with what would keep it."""
    lost = [
        f"{mechanism}, which needs {first + 1} layers"
        for mechanism, first in _first_layers(whole).items()
        if first is not None and first >= cut.text.layers
    ]
    before, after = whole.text.moe, cut.text.moe
    if before and after and cut.text.moe_layers and after.experts <= before.top_k < before.experts:
        lost.append(f"the choice of experts, which needs more than {before.top_k}")
    return lost
