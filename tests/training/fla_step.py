"""Prints the report on one step with fla's chunked KDA. Run it in the engines' environment."""

import sys

import torch

import kimi_ref
from benchmarks.detection.inputs import inputs_of
from benchmarks.detection.models import golden_model
from kimi_ref.backends.interpreter import interpret_triton
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.edits import find
from kimi_ref.text.kda import KDA


def fla_kda(q, k, v, g, beta, state=None, cu_seqlens=None):
    from fla.ops.kda import chunk_kda  # only once Triton is set to interpret

    return chunk_kda(
        q, k, v, g, beta, initial_state=state, output_final_state=True, cu_seqlens=cu_seqlens
    )


if __name__ == "__main__":
    interpret_triton()
    name, edit, kind = sys.argv[1:]
    golden = golden_model(name, (edit,), 13)
    inputs = inputs_of(kind, golden.config, 13, name)
    inputs.pop("step_lengths", None)
    port = copy_of(golden, torch.bfloat16)
    for kda in find(port, KDA):
        kda.core.fn = fla_kda
    print(kimi_ref.diff(golden, kimi_ref.trace(port, gradients=True, **inputs), diagnose=False))
