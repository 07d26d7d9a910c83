"""Mistakes in norms and biases, wherever they stand."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.norm import RMSNorm, rms_norm
from kimi_ref.parity.mistakes.catalogue import EPS_BOUNDS, Constant, Site, mistake
from kimi_ref.parity.run.edits import change_output, replace_forward, replace_weight
from kimi_ref.text.kda import GatedRMSNorm
from kimi_ref.vision.patch_embed import PatchProjection

NORMS = (RMSNorm, nn.RMSNorm, nn.LayerNorm)
CALLED = r"(?<!_res_norm)$"  # the attention residuals only borrow their norms' weights
EPS = Constant(lambda site: site.module.eps, (1e-6, 1e-5), bounds=EPS_BOUNDS)
EPS_FIX = "Use an eps of {right} in %s; the backend's behaves like {value}."


def _set_eps(site: Site, value: float) -> None:
    site.module.eps = value


@mistake(
    NORMS,
    EPS_FIX % "the tower's norms",
    path="^vision_tower",
    constant=Constant(EPS.right, (2**-7, *EPS.tries), bounds=EPS_BOUNDS),
)
def vision_norm_eps(site: Site, value: float) -> None:
    _set_eps(site, value)


@mistake(NORMS, EPS_FIX % "the projector's norm", path=r"projector\.", constant=EPS)
def projector_norm_eps(site: Site, value: float) -> None:
    _set_eps(site, value)


@mistake(
    RMSNorm,
    "Use an eps of {right} in MLA's latent norms, whatever rms_norm_eps says, "
    "or match the backend with --set latent_eps={value}.",
    path="_a_layernorm$",
    constant=EPS,
)
def mla_latent_eps(site: Site, value: float) -> None:
    _set_eps(site, value)


@mistake(
    (*NORMS, GatedRMSNorm),
    EPS_FIX % "the text model's norms",
    path=r"(input_layernorm|attention_layernorm|model\.norm|o_norm|expert_norm|k_norm)$",
    constant=EPS,
)
def text_norm_eps(site: Site, value: float) -> None:
    _set_eps(site, value)


@mistake(NORMS, "Apply this norm; it is missing.", path=r"(?<!_expert_norm)" + CALLED)
def norm_skipped(site: Site) -> None:
    replace_forward(site.module, lambda x: x)


@mistake(
    RMSNorm,
    "Load routed_expert_norm and apply it to the routed experts' sum.",
    path="routed_expert_norm$",
)
def moe_latent_norm_dropped(site: Site) -> None:
    norm_skipped(site)


@mistake((*NORMS, GatedRMSNorm), "Load the norm's weight; it is all ones.", path=CALLED)
def norm_weight_not_loaded(site: Site) -> None:
    replace_weight(site.module, "weight", torch.ones_like(site.module.weight))


@mistake(
    (RMSNorm, nn.RMSNorm, GatedRMSNorm),
    "Multiply by the norm's weight itself, not by one plus it as Gemma does.",
    path=CALLED,
)
def norm_weight_plus_one(site: Site) -> None:
    replace_weight(site.module, "weight", site.module.weight + 1)


@mistake(nn.LayerNorm, "This is a LayerNorm: subtract the mean and add the bias.")
def layernorm_as_rmsnorm(site: Site) -> None:
    norm = site.module
    replace_forward(norm, lambda x: rms_norm(x, norm.weight, norm.eps))


@mistake((RMSNorm, nn.RMSNorm), "This is an RMS norm: do not subtract the mean.", path=CALLED)
def rmsnorm_as_layernorm(site: Site) -> None:
    def centred(x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], site.module.weight, None, site.module.eps)

    replace_forward(site.module, centred)


@mistake(
    (nn.Linear, nn.LayerNorm, PatchProjection),
    "Load the bias and add it; it is missing.",
    when=lambda site: site.module.bias is not None,
)
def bias_dropped(site: Site) -> None:
    replace_weight(site.module, "bias", torch.zeros_like(site.module.bias))


@mistake(
    nn.Linear,
    "Add the bias once: under tensor parallelism, on one rank or after the reduction.",
    path=r"\.(wo|fc1|proj\.2|linear_2)$",
    when=lambda site: site.module.bias is not None,
)
def bias_added_twice(site: Site) -> None:
    change_output(site.module, lambda out: out + site.module.bias)


@mistake(
    nn.Linear,
    "Transpose this square matrix: checkpoints store [out, in].",
    when=lambda site: site.module.in_features == site.module.out_features,
)
def square_weight_transposed(site: Site) -> None:
    replace_weight(site.module, "weight", site.module.weight.T.contiguous())
