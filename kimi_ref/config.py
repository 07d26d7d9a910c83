"""What selects the maths. Every eps and convention is a named field; layers count from 0."""

from dataclasses import dataclass
from typing import Literal

from kimi_ref.errors import InputError

__all__ = [
    "Config",
    "GatingConfig",
    "IndexerConfig",
    "InputError",
    "KDAConfig",
    "MLAConfig",
    "MoEConfig",
    "RopeConfig",
    "TextConfig",
    "VisionConfig",
    "YarnConfig",
]


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """MoonViT-3d and its projector. The defaults are K2.5's conventions."""

    width: int
    attention_width: int
    heads: int
    layers: int
    mlp_width: int
    table_size: tuple[int, int] = (64, 64)
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    patch_size: int = 14
    max_frames: int = 4
    max_side: int = 512  # in patches
    merge_size: tuple[int, int] = (2, 2)
    rope_theta: float = 10000.0
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    norm_eps: float = 1e-5
    patch_bias: bool = True
    attention_bias: bool = True
    mlp_bias: bool = True
    attend_across_items: bool = False  # K2.5's eager fallback adds its mask to the scores
    projector_name: Literal["mm_projector", "multi_modal_projector"] = "mm_projector"
    projector_norm: Literal["pre", "post"] = "pre"
    projector_bias: bool = True
    projector_eps: float = 1e-5


@dataclass(frozen=True, kw_only=True)
class YarnConfig:
    factor: float
    window: int  # the context length before scaling
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 1.0
    mscale_all_dim: float = 0.0


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    theta: float
    yarn: YarnConfig | None = None


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    heads: int
    head_dim: int
    top_k: int
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    norm_eps: float = 1e-5


@dataclass(frozen=True, kw_only=True)
class MLAConfig:
    heads: int
    q_rank: int | None  # None: no query latent
    kv_rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    rope: RopeConfig | None = None  # None: the rope part is not rotated
    latent_eps: float = 1e-6
    output_gate: bool = False
    absorbed: bool = False


@dataclass(frozen=True, kw_only=True)
class KDAConfig:
    heads: int
    head_dim: int
    conv_width: int = 4
    gate_lower_bound: float | None = None  # None: the softplus decay
    full_rank_gate: bool = False
    l2_eps: float = 1e-6
    norm_eps: float = 1e-5


@dataclass(frozen=True, kw_only=True)
class GatingConfig:
    """The activation of every gated MLP."""

    kind: Literal["silu", "situ"] = "silu"
    gate_cap: float = 1.0  # SiTU only
    up_cap: float | None = None  # SiTU only


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    experts: int
    top_k: int
    expert_width: int
    shared_experts: int
    scoring: Literal["sigmoid", "softmax"] = "sigmoid"
    renormalize: bool = True
    routed_scale: float = 1.0
    bias_in_weights: bool = False  # Kimi-Linear's released code adds the bias to s in place
    groups: int = 1
    top_groups: int = 1
    excluded_score: float = float("-inf")  # of experts outside the chosen groups
    latent_width: int | None = None
    latent_norm: bool = False
    norm_eps: float = 1e-5
    name: Literal["mlp", "block_sparse_moe"] = "mlp"


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    vocab_size: int
    width: int
    layers: int
    dense_width: int
    norm_eps: float
    gating: GatingConfig = GatingConfig()
    mla: MLAConfig
    kda: KDAConfig | None = None
    kda_layers: tuple[int, ...] = ()  # the others are MLA
    indexer: IndexerConfig | None = None
    sparse_layers: tuple[int, ...] = ()
    moe: MoEConfig | None = None
    moe_layers: tuple[int, ...] = ()  # the others are dense
    block_size: int | None = None  # layers per attention-residual block


@dataclass(frozen=True, kw_only=True)
class Config:
    text: TextConfig
    vision: VisionConfig | None = None
    media_token_id: int | None = None
    pad_token_id: int | None = None
    zero_pad_embeddings: bool = False  # only in prompts that hold media
    definitions: bool = False  # run the defining form of each step, never a tuned one
