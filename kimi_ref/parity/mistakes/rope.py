"""Mistakes in MLA's RoPE and YaRN."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kimi_ref.common.op import Op
from kimi_ref.common.precision import wide
from kimi_ref.common.rotation import rotate_pairs
from kimi_ref.config import RopeConfig
from kimi_ref.parity.mistakes.catalogue import Constant, Site, mistake
from kimi_ref.parity.mistakes.steps import steps_of
from kimi_ref.parity.run.edits import (
    Call,
    change_arguments,
    intercept,
    replace_forward,
    watch_arguments,
)
from kimi_ref.text.mla import MLA
from kimi_ref.text.rope import rope_frequencies, rope_table, yarn_magnitude

THETAS = (10000.0, 50000.0, 100000.0, 500000.0, 1000000.0)
THETA_BOUNDS = (100.0, 1e9)


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`rotate_pairs` as Llama lays it out: channel j is paired with j + d/2."""
    paired = x.unflatten(-1, (2, -1)).mT.flatten(-2)
    return rotate_pairs(paired, cos, sin).unflatten(-1, (-1, 2)).mT.flatten(-2)


def _rope(site: Site) -> Any:
    return site.module.config.rope if site.module.config.rope_dim else None


def _yarn(site: Site) -> Any:
    return _rope(site) and _rope(site).yarn


def _magnitude(site: Site) -> float:
    return yarn_magnitude(_yarn(site), _yarn(site).mscale_all_dim) if _yarn(site) else 1.0


def _tabulate(site: Site, **fields: Any) -> None:
    site.module.table.constants["config"] = replace(_rope(site), **fields)


@mistake(MLA, "Rotate the rope parts of the queries and the shared key.", when=_rope)
def mla_rope_dropped(site: Site) -> None:
    replace_forward(site.module.rotate, lambda x, cos, sin: x)


@mistake(
    MLA,
    "Rotate nothing where mla_use_nope is set; the backend applies RoPE with theta {value}.",
    when=lambda site: site.module.config.rope_dim and not _rope(site),
    constant=Constant(lambda site: None, THETAS, fitted=False, bounds=THETA_BOUNDS),
)
def mla_rope_despite_nope(site: Site, value: float) -> None:
    config, rope = site.module.config, RopeConfig(theta=value)
    site.module.table = Op(rope_table, width=config.rope_dim, config=rope)


@mistake(MLA, "In MLA's RoPE, pair channel 2j with 2j+1, not with j + d/2.", when=_rope)
def mla_rope_split_halves(site: Site) -> None:
    replace_forward(site.module.rotate, rotate_halves)


@mistake(MLA, "Turn each pair the other way: the sine has the wrong sign.", when=_rope)
def mla_rope_reversed(site: Site) -> None:
    change_arguments(site.module.rotate, sin=torch.neg)


@mistake(
    MLA,
    "Rotate the shared key too, not only the queries.",
    when=lambda site: _rope(site) and site.module.config.heads > 1,
)
def mla_rope_skips_key(site: Site) -> None:
    # The shared key is the one with a single head.
    intercept(site.module.rotate, lambda call: call() if call.x.shape[2] > 1 else call.x)


@mistake(
    MLA,
    "Use theta {right} in MLA's RoPE; the backend's behaves like {value}.",
    when=_rope,
    constant=Constant(lambda site: _rope(site).theta, THETAS, bounds=THETA_BOUNDS),
)
def mla_rope_theta(site: Site, value: float) -> None:
    _tabulate(site, theta=value)


@mistake(
    MLA,
    "Keep RoPE's frequencies in float32: rounded to bfloat16, their error grows with distance.",
    when=_rope,
)
def mla_rope_frequencies_in_bfloat16(site: Site) -> None:
    def table(call: Call) -> tuple[Tensor, Tensor]:
        exact = rope_frequencies(site.module.config.rope_dim, site.module.table.constants["config"])
        rounded = exact.bfloat16().to(call.positions.device, wide(call.dtype))
        angles = call.positions[..., None] * rounded
        gain, _ = call(positions=torch.zeros_like(call.positions))  # YaRN's, as cos 0 is 1
        return (angles.cos() * gain).to(call.dtype), (angles.sin() * gain).to(call.dtype)

    intercept(site.module.table, table)


@mistake(MLA, "Continue a step's positions from the cache's length.", when=_rope, needs="steps")
def positions_restart_each_step(site: Site) -> None:
    arguments = watch_arguments(site.module)

    def restart(positions: Tensor) -> Tensor:
        start = steps_of(arguments.layout).start
        return positions - positions[:, start[-positions.shape[1] :] - len(start)]

    change_arguments(site.module.table, positions=restart)


@mistake(
    MLA, "A decode step's position is the cache's length, not one more.", when=_rope, needs="steps"
)
def positions_skip_one_after_prefill(site: Site) -> None:
    arguments = watch_arguments(site.module)

    def skip(positions: Tensor) -> Tensor:
        steps = steps_of(arguments.layout)
        return positions + (steps.depth[steps.start[-positions.shape[1] :]] > 0)

    change_arguments(site.module.table, positions=skip)


@mistake(
    MLA,
    "Multiply the softmax scale by YaRN's (1 + 0.1 mscale_all_dim ln factor) squared.",
    when=lambda site: _magnitude(site) != 1,
)
def yarn_softmax_scale_dropped(site: Site) -> None:
    site.module.scale /= _magnitude(site) ** 2


@mistake(
    MLA,
    "Square YaRN's magnitude in the softmax scale.",
    when=lambda site: _magnitude(site) != 1,
)
def yarn_softmax_scale_not_squared(site: Site) -> None:
    site.module.scale /= _magnitude(site)


@mistake(MLA, "Stretch the slow frequencies with YaRN at every length.", when=_yarn)
def yarn_frequencies_dropped(site: Site) -> None:
    _tabulate(site, yarn=None)


@mistake(MLA, "Read rope_scaling: the backend runs plain RoPE, without YaRN.", when=_yarn)
def yarn_dropped(site: Site) -> None:
    yarn_frequencies_dropped(site)
    yarn_softmax_scale_dropped(site)


@mistake(
    MLA,
    "Multiply cos and sin by m(mscale) / m(mscale_all_dim), not by m(mscale) alone.",
    when=lambda site: _magnitude(site) != 1,
)
def yarn_magnitude_on_cos_and_sin(site: Site) -> None:
    _tabulate(site, yarn=replace(_yarn(site), mscale_all_dim=0.0))


@mistake(
    MLA,
    "Take YaRN's factor, {right}, from the config; the backend's behaves like {value}.",
    when=_yarn,
    constant=Constant(lambda site: _yarn(site).factor, (40.0, 4.0), bounds=(1, 1024)),
)
def yarn_factor(site: Site, value: float) -> None:
    yarn = replace(_yarn(site), factor=value)
    site.module.scale *= (yarn_magnitude(yarn, yarn.mscale_all_dim) / _magnitude(site)) ** 2
    _tabulate(site, yarn=yarn)


@mistake(
    MLA,
    "Take YaRN's beta_fast, {right}, from the config; the backend's behaves like {value}.",
    when=_yarn,
    constant=Constant(
        lambda site: _yarn(site).beta_fast, (32.0, 1.0), fitted=False, bounds=(1, 128)
    ),
)
def yarn_beta_fast(site: Site, value: float) -> None:
    _tabulate(site, yarn=replace(_yarn(site), beta_fast=value))
