"""Each release's sizes and storage, and smaller models of each that keep all its mechanisms.

`-tiny` runs in an instant. `-small` has the head sizes and widths that engines' kernels demand.
`-wide` is tiny, but counts as far as its release does: in experts, in heads, and past 16-bit ids.
"""

from dataclasses import dataclass, replace
from typing import Literal

from kimi_ref.config import (
    Config,
    GatingConfig,
    IndexerConfig,
    KDAConfig,
    MLAConfig,
    MoEConfig,
    RopeConfig,
    TextConfig,
    VisionConfig,
    YarnConfig,
)
from kimi_ref.errors import InputError

__all__ = ["PRESETS", "RELEASES", "Preset", "Storage", "get_preset"]


@dataclass(frozen=True, kw_only=True)
class Storage:
    """How a release stores its tensors. What is not named here is bfloat16."""

    quantisation: Literal["mxfp4", "int4", "fp8"] | None = None
    float32: tuple[str, ...] = ("A_log", "dt_bias", "e_score_correction_bias")  # ends of names
    padded_a_log: bool = False  # to the head width; otherwise [1, 1, heads, 1]
    stale_inv_freq: bool = False

    def decoded(self) -> "Storage":
        """The same names and layouts, with every tensor in plain float32."""
        return replace(self, quantisation=None, float32=("",), stale_inv_freq=False)


@dataclass(frozen=True, kw_only=True)
class Preset:
    release: str
    repo: str
    model_type: str
    config: Config
    storage: Storage
    trained: bool = False  # whether its seeded weights imitate trained ones


def _mla(heads: int, q_rank: int | None, rope: RopeConfig | None = None) -> MLAConfig:
    return MLAConfig(
        heads=heads, q_rank=q_rank, kv_rank=512, nope_dim=128, rope_dim=64, v_dim=128, rope=rope
    )


def _k2_text(norm_eps: float, factor: float, beta_fast: float) -> TextConfig:
    yarn = YarnConfig(factor=factor, window=4096, beta_fast=beta_fast, mscale_all_dim=1.0)
    return TextConfig(
        vocab_size=163840,
        width=7168,
        layers=61,
        dense_width=18432,
        norm_eps=norm_eps,
        mla=_mla(64, 1536, RopeConfig(theta=50000.0, yarn=yarn)),
        moe=MoEConfig(
            experts=384,
            top_k=8,
            expert_width=2048,
            shared_experts=1,
            routed_scale=2.827,
            norm_eps=norm_eps,
        ),
        moe_layers=tuple(range(1, 61)),
    )


def _kda_layers(layers: int) -> tuple[int, ...]:
    """Every fourth layer, and the last, is MLA."""
    return tuple(n for n in range(layers - 1) if n % 4 != 3)


def _mla_layers(layers: int) -> tuple[int, ...]:
    return tuple(sorted(set(range(layers)) - set(_kda_layers(layers))))


_K25_VISION = VisionConfig(width=1152, attention_width=1152, heads=16, layers=27, mlp_width=4304)

_VL = Config(
    text=TextConfig(
        vocab_size=163840,
        width=2048,
        layers=27,
        dense_width=11264,
        norm_eps=1e-5,
        mla=_mla(16, None, RopeConfig(theta=800000.0)),
        moe=MoEConfig(experts=64, top_k=6, expert_width=1408, shared_experts=2, routed_scale=2.446),
        moe_layers=tuple(range(1, 27)),
    ),
    vision=replace(_K25_VISION, max_frames=1, projector_name="multi_modal_projector"),
    media_token_id=163605,
)

_K25 = Config(
    text=_k2_text(1e-5, factor=64.0, beta_fast=32.0),
    vision=_K25_VISION,
    media_token_id=163605,
    pad_token_id=163839,
    zero_pad_embeddings=True,
)

_LINEAR = Config(
    text=TextConfig(
        vocab_size=163840,
        width=2304,
        layers=27,
        dense_width=9216,
        norm_eps=1e-5,
        mla=_mla(32, None),
        kda=KDAConfig(heads=32, head_dim=128),
        kda_layers=_kda_layers(27),
        moe=MoEConfig(
            experts=256,
            top_k=8,
            expert_width=1024,
            shared_experts=1,
            routed_scale=2.446,
            name="block_sparse_moe",
        ),
        moe_layers=tuple(range(1, 27)),
    )
)

_K3 = replace(
    _K25,
    text=TextConfig(
        vocab_size=163840,
        width=7168,
        layers=93,
        dense_width=33792,
        norm_eps=1e-5,
        gating=GatingConfig(kind="situ", gate_cap=4.0, up_cap=25.0),
        mla=replace(_mla(96, 1536), output_gate=True),
        kda=KDAConfig(heads=96, head_dim=128, gate_lower_bound=-5.0, full_rank_gate=True),
        kda_layers=_kda_layers(93),
        moe=MoEConfig(
            experts=896,
            top_k=16,
            expert_width=3072,
            shared_experts=2,
            latent_width=3584,
            latent_norm=True,
            name="block_sparse_moe",
        ),
        moe_layers=tuple(range(1, 93)),
        block_size=12,
    ),
    vision=VisionConfig(
        width=1024,
        attention_width=1536,
        heads=12,
        layers=27,
        mlp_width=4096,
        interpolation="bilinear",
        norm="rmsnorm",
        norm_eps=2**-23,
        patch_bias=False,
        attention_bias=False,
        mlp_bias=False,
        projector_norm="post",
        projector_bias=False,
    ),
)

_K31 = replace(
    _K3,
    text=replace(
        _K3.text,
        indexer=IndexerConfig(heads=32, head_dim=128, top_k=2048),
        sparse_layers=_mla_layers(93),
    ),
)

_K3_STORAGE = Storage(
    quantisation="mxfp4",
    float32=(*Storage.float32, "conv1d.weight", "o_norm.weight"),
    padded_a_log=True,
)

RELEASES = {
    release: Preset(
        release=release, repo=f"moonshotai/{repo}", model_type=kind, config=config, storage=storage
    )
    for release, repo, kind, config, storage in [
        ("kimi-vl", "Kimi-VL-A3B-Instruct", "kimi_vl", _VL, Storage(float32=())),
        (
            "kimi-k2",
            "Kimi-K2-Instruct",
            "kimi_k2",
            Config(text=_k2_text(1e-6, factor=32.0, beta_fast=1.0)),
            Storage(quantisation="fp8", stale_inv_freq=True),
        ),
        ("kimi-k2.5", "Kimi-K2.5", "kimi_k25", _K25, Storage(quantisation="int4")),
        (
            "kimi-linear",
            "Kimi-Linear-48B-A3B-Instruct",
            "kimi_linear",
            _LINEAR,
            Storage(float32=("A_log", "dt_bias")),
        ),
        ("kimi-k3", "Kimi-K3", "kimi_k3", _K3, _K3_STORAGE),
        ("kimi-k3.1", "Kimi-K3.1-Pro", "kimi_k31", _K31, _K3_STORAGE),
    ]
}


def _few_layers(text: TextConfig) -> TextConfig:
    """Every kind of layer, and three blocks of attention residuals."""
    layers = 5 if text.kda else 3
    return replace(
        text,
        layers=layers,
        kda_layers=_kda_layers(layers) if text.kda else (),
        sparse_layers=_mla_layers(layers) if text.indexer else (),
        moe_layers=tuple(range(1, layers)),
        block_size=text.block_size and 2,
    )


def _resized(preset: Preset, text: TextConfig, vision: VisionConfig | None) -> Preset:
    config = replace(
        preset.config,
        text=text,
        vision=vision,
        media_token_id=preset.config.media_token_id and text.vocab_size - 3,
        pad_token_id=preset.config.pad_token_id and text.vocab_size - 1,
    )
    return replace(preset, config=config)


def _tiny(preset: Preset) -> Preset:
    """Axes get different sizes, so that a swap of two cannot go unseen."""
    text, vision = _few_layers(preset.config.text), preset.config.vision
    assert text.moe
    rope = text.mla.rope
    if rope and rope.yarn:  # a short window brings YaRN's ramp within reach of short prompts
        rope = replace(rope, yarn=replace(rope.yarn, window=128))
    text = replace(
        text,
        vocab_size=256,
        width=160 if preset.storage.quantisation == "fp8" else 96,  # FP8: a partial edge block
        dense_width=112,
        mla=replace(
            text.mla,
            heads=3,
            q_rank=text.mla.q_rank and 40,
            kv_rank=48,
            nope_dim=24,
            rope_dim=16,
            v_dim=20,
            rope=rope,
        ),
        kda=text.kda and replace(text.kda, heads=3, head_dim=32 if text.block_size else 24),
        indexer=text.indexer and replace(text.indexer, heads=6, head_dim=16, top_k=12),
        moe=replace(
            text.moe,
            experts=10,
            top_k=3,
            expert_width=32,
            latent_width=text.moe.latent_width and 64,
        ),
    )
    if text.block_size:
        text = replace(text, width=80)
    if vision:
        vision = replace(
            vision,
            width=32,
            attention_width=32 if vision.attention_width == vision.width else 48,
            heads=2,
            layers=2,
            mlp_width=56,
            table_size=(6, 6),
        )
    return _resized(preset, text, vision)


def _small(preset: Preset) -> Preset:
    """The release's own head sizes, in 8 heads, so that they split over 2, 4 or 8 ranks."""
    text, vision, heads = _few_layers(preset.config.text), preset.config.vision, 8
    assert text.moe
    text = replace(
        text,
        vocab_size=1536,
        width=1024 if text.block_size else 512,  # SGLang's residual mix works in 1,024s
        dense_width=512,
        mla=replace(text.mla, heads=heads, q_rank=text.mla.q_rank and 256),
        kda=text.kda and replace(text.kda, heads=heads),
        indexer=text.indexer and replace(text.indexer, top_k=512),
        moe=replace(
            text.moe,
            experts=16,
            top_k=4,
            expert_width=256,
            latent_width=text.moe.latent_width and 512,
        ),
    )
    if vision:
        attention_width = vision.attention_width // vision.heads * heads
        vision = replace(
            vision,
            width=attention_width if vision.attention_width == vision.width else 512,
            attention_width=attention_width,
            heads=heads,
            layers=3,  # llama.cpp's converter needs as many
            mlp_width=768,
            table_size=(16, 16),
        )
    return replace(_resized(preset, text, vision), trained=True)


def _wide(preset: Preset) -> Preset:
    """Only its last layer has experts, since each takes time however small it is."""
    tiny, real = _tiny(preset).config, preset.config.text
    assert tiny.text.moe and real.moe
    text = replace(
        tiny.text,
        vocab_size=real.vocab_size // 2,
        mla=replace(tiny.text.mla, heads=real.mla.heads),
        moe=replace(tiny.text.moe, experts=real.moe.experts, top_k=real.moe.top_k),
        moe_layers=tiny.text.moe_layers[-1:],
    )
    return _resized(preset, text, tiny.vision)


_SIZES = {"tiny": _tiny, "small": _small, "wide": _wide}
PRESETS = RELEASES | {
    f"{name}-{size}": resize(preset)
    for size, resize in _SIZES.items()
    for name, preset in RELEASES.items()
}
_SAME_MATHS = {"kimi-k2.6": "kimi-k2.5", "kimi-k2.7": "kimi-k2.5"}


def find_preset(name: str) -> Preset | None:
    release, _, size = name.rpartition("-")
    release = release if size in _SIZES else name
    return PRESETS.get(name.replace(release, _SAME_MATHS.get(release, release)))


def get_preset(name: str) -> Preset:
    if (preset := find_preset(name)) is None:
        raise InputError(f"{name}: no such preset; there are {', '.join(PRESETS)}")
    return preset
