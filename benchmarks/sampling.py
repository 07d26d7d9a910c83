"""One KDA and one MLA layer of `kimi-k3-small` in bfloat16, judged on 256 of up to 131,072 tokens.

Making the longest dump takes far longer than judging it. Give a folder to keep the dumps in.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import kimi_ref
from benchmarks.measure import GB, heading, in_fresh_process, show
from benchmarks.workloads import prompt
from kimi_ref.common.attention import Visible
from kimi_ref.parity.arithmetic.wide_sums import widen_sums
from kimi_ref.parity.run.edits import replace_forward
from kimi_ref.presets import Preset, get_preset
from kimi_ref.weights.writing.shrink import shrink

LENGTHS, SAMPLE = (13_107, 131_072), 256


def two_layers() -> Preset:
    whole = get_preset("kimi-k3-small")
    text = replace(whole.config.text, kda_layers=(0,))
    return shrink(replace(whole, config=replace(whole.config, text=text)), layers=2)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Visible) -> Tensor:
    """As flash attention computes it: in float32, with no mask in memory."""
    padded = F.pad(v, (0, k.shape[-1] - v.shape[-1]))
    heads_first = (x.float().transpose(1, 2) for x in (q, k, padded))
    out = F.scaled_dot_product_attention(*heads_first, is_causal=True, scale=scale)
    return out.transpose(1, 2)[..., : v.shape[-1]].to(v.dtype)


def record(path: Path, tokens: int) -> None:
    port = kimi_ref.load(two_layers(), torch.bfloat16)
    replace_forward(port.decoder.layers[1].self_attn.core, causal_attention)
    widen_sums(port)
    with kimi_ref.record(port, path):
        port(**prompt(port.config, tokens), logit_positions=torch.tensor([-1]))


def judge(path: Path) -> None:
    report = kimi_ref.diff(kimi_ref.load(two_layers()), path, sample=SAMPLE)
    if report.verdict != "pass":
        raise SystemExit(f"an honest run did not pass:\n{report}")


def main(folder: Path) -> None:
    heading(f"A KDA and an MLA layer, {SAMPLE} tokens sampled")
    seconds = []
    for tokens in LENGTHS:
        if not (path := folder / f"{tokens}.safetensors").exists():
            in_fresh_process(record, path, tokens)
        cost = in_fresh_process(judge, path)
        seconds.append(cost.seconds)
        label = f"{tokens:,} tokens, a dump of {path.stat().st_size / GB:.1f} GB"
        show(label, f"{cost.seconds:.0f} s, {cost.peak / GB:.1f} GB")
    show("ten times the tokens", f"{seconds[1] / seconds[0]:.1f}x the time")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
