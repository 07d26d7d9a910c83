"""Hypothesis strategies for small, valid configs. Each can be written as its release's JSON."""

from dataclasses import replace

from hypothesis import strategies as st

from kimi_ref.config import (
    Config,
    GatingConfig,
    MLAConfig,
    MoEConfig,
    RopeConfig,
    TextConfig,
    VisionConfig,
    YarnConfig,
)
from kimi_ref.presets import RELEASES, Preset, get_preset

# Multiples of 32 are stored quantised, and widths past 128 give FP8 a partial edge block.
_WIDTHS = st.sampled_from([16, 12, 22, 32, 40, 64, 136])
_HEAD_WIDTHS = st.sampled_from([8, 5, 6, 12, 16])
_HEADS = st.integers(1, 3)


def configs(release: str | None = None) -> st.SearchStrategy[Config]:
    """Toy configs with the mechanisms of `release`, or of any release, and other settings."""
    return presets(release).map(lambda preset: preset.config)


def presets(release: str | None = None) -> st.SearchStrategy[Preset]:
    """`configs`, each with its release's storage, so that `kimi_ref.load` gives it weights."""
    chosen = list(RELEASES.values()) if release is None else [get_preset(release)]
    return st.sampled_from(chosen).flatmap(
        lambda preset: _config(preset.config).map(lambda config: replace(preset, config=config))
    )


@st.composite
def _config(draw: st.DrawFn, released: Config) -> Config:
    text = draw(_text(released.text))
    return replace(
        released,
        text=text,
        vision=released.vision and draw(_vision(released.vision)),
        media_token_id=released.media_token_id and text.vocab_size - 3,
        pad_token_id=released.pad_token_id and text.vocab_size - 1,
    )


@st.composite
def _text(draw: st.DrawFn, released: TextConfig) -> TextConfig:
    assert released.moe
    eps = draw(st.sampled_from([released.norm_eps, 3e-6, 1e-3]))
    layers = draw(st.integers(2 if released.kda else 1, 4))
    kda, kda_layers = released.kda, list[int]()
    if kda:  # at least one layer of each kind
        kda_layers = sorted(
            draw(st.sets(st.integers(0, layers - 1), min_size=1, max_size=layers - 1))
        )
        kda = replace(
            kda,
            heads=draw(_HEADS),
            head_dim=draw(_HEAD_WIDTHS),
            conv_width=draw(st.sampled_from([4, 2, 3, 5])),
            gate_lower_bound=draw(st.sampled_from([kda.gate_lower_bound, None, -2.0])),
            full_rank_gate=kda.full_rank_gate != draw(st.booleans()),
            norm_eps=eps,
        )
    indexer, sparse_layers = released.indexer, list[int]()
    if indexer:
        full = [n for n in range(layers) if n not in kda_layers]
        sparse_layers = sorted(draw(st.sets(st.sampled_from(full), min_size=1)))
        indexer = replace(
            indexer,
            heads=draw(st.integers(2, 5)),
            head_dim=draw(_HEAD_WIDTHS),
            top_k=draw(st.integers(2, 9)),
            norm=draw(st.sampled_from(["layernorm", "rmsnorm"])),
            norm_eps=eps,
        )
    gating = released.gating
    if gating.kind == "situ":
        gate_cap = draw(st.sampled_from([gating.gate_cap, 1.0]))
        up_cap = draw(st.sampled_from([gating.up_cap, None, 6.0]))
        gating = GatingConfig(kind="situ", gate_cap=gate_cap, up_cap=up_cap)
    dense, every = draw(st.integers(0, layers - 1)), draw(st.integers(1, 2))
    every = every if any(n % every == 0 for n in range(dense, layers)) else 1
    return TextConfig(
        vocab_size=draw(st.sampled_from([32, 47, 100])),
        width=draw(_WIDTHS),
        layers=layers,
        dense_width=draw(_WIDTHS),
        norm_eps=eps,
        gating=gating,
        mla=draw(_mla(released.mla, needs_query_latent=indexer is not None)),
        kda=kda,
        kda_layers=tuple(kda_layers),
        indexer=indexer,
        sparse_layers=tuple(sparse_layers),
        moe=replace(draw(_moe(released.moe)), norm_eps=eps),
        moe_layers=tuple(n for n in range(dense, layers) if n % every == 0),
        block_size=released.block_size and draw(st.integers(1, layers + 1)),
    )


@st.composite
def _mla(draw: st.DrawFn, released: MLAConfig, needs_query_latent: bool) -> MLAConfig:
    rope = None
    if released.rope:
        yarn = _yarn() if released.rope.yarn else st.none() | _yarn()
        theta = draw(st.sampled_from([released.rope.theta, 10000.0, 100.0]))
        rope = RopeConfig(theta=theta, yarn=draw(yarn))
    ranks = st.sampled_from([10, 24])
    return replace(
        released,
        heads=draw(_HEADS),
        q_rank=draw(ranks if needs_query_latent else ranks | st.none()),
        kv_rank=draw(st.sampled_from([14, 9, 32])),
        nope_dim=draw(_HEAD_WIDTHS),
        rope_dim=draw(st.sampled_from([4, 2, 10, 16])),
        v_dim=draw(_HEAD_WIDTHS),
        rope=rope,
    )


def _yarn() -> st.SearchStrategy[YarnConfig]:
    return st.builds(
        YarnConfig,
        factor=st.sampled_from([32.0, 64.0, 2.5, 1.0]),
        window=st.sampled_from([128, 16, 4096]),
        beta_fast=st.sampled_from([32.0, 1.0, 4.0]),
        beta_slow=st.sampled_from([1.0, 0.5]),
        mscale=st.sampled_from([1.0, 0.707]),
        mscale_all_dim=st.sampled_from([1.0, 0.0, 0.5]),
    )


@st.composite
def _moe(draw: st.DrawFn, released: MoEConfig) -> MoEConfig:
    groups, size = draw(st.integers(1, 3)), draw(st.integers(2, 5))
    top_groups = draw(st.integers(1, groups))
    latent = released.latent_width and draw(_WIDTHS)
    return replace(
        released,
        experts=groups * size,
        top_k=draw(st.integers(1, min(4, top_groups * size))),
        expert_width=draw(st.sampled_from([8, 14, 32])),
        shared_experts=draw(st.sampled_from([1, 0, 2])),
        scoring=draw(st.sampled_from(["sigmoid", "softmax"])),
        renormalize=not draw(st.booleans()),
        routed_scale=draw(st.sampled_from([released.routed_scale, 1.0, 1.7])),
        groups=groups,
        top_groups=top_groups,
        latent_width=latent,
        latent_norm=released.latent_norm and not draw(st.booleans()),
    )


@st.composite
def _vision(draw: st.DrawFn, released: VisionConfig) -> VisionConfig:
    heads = draw(_HEADS)
    attention_width = heads * draw(st.sampled_from([8, 12, 4] if heads > 1 else [8, 12]))
    same = released.attention_width == released.width
    return replace(
        released,
        width=attention_width if same else draw(st.sampled_from([10, 16, 22])),
        attention_width=attention_width,
        heads=heads,
        layers=draw(st.integers(1, 2)),
        mlp_width=draw(st.sampled_from([14, 20])),
        table_size=(draw(st.integers(2, 7)), draw(st.integers(2, 7))),
    )
