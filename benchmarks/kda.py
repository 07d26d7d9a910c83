"""`chunked_kda` beside every CPU form of KDA in transformers and fla."""

import inspect
import runpy
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.kimi_linear import modeling_kimi_linear as hf

from benchmarks.measure import cost_of, heading, race, require_agreement, show, show_profile
from kimi_ref.text.kda import chunked_kda, recurrent_kda

TOKENS, HEADS, WIDTH = 1024, 16, 128
OURS = ("float32", "float64")
DECAYS = {"weak": 0.1, "K3's range": 5.0, "strong": 80.0}


def inputs(strongest: float) -> list[Tensor]:
    torch.manual_seed(0)
    q, k, v, gate = torch.randn(4, 1, TOKENS, HEADS, WIDTH)
    beta = torch.rand(1, TOKENS, HEADS)
    return [F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, -strongest * gate.sigmoid(), beta]


def peers() -> dict[str, Callable[..., tuple[Tensor, Tensor]]]:
    # Importing fla.ops needs Triton, but this one file does not.
    fla = runpy.run_path(str(distribution("fla-core").locate_file("fla/ops/kda/naive.py")))
    # Unwrapped, transformers' functions are its own PyTorch and never fla's Triton.
    forms = {
        "transformers recurrent": inspect.unwrap(hf.recurrent_kimi_delta_attention),
        "fla recurrent": fla["naive_recurrent_kda"],
    }
    for size in (8, 16, 64):
        chunked = inspect.unwrap(hf.chunk_kimi_delta_attention)
        forms[f"transformers chunks of {size}"] = partial(chunked, chunk_size=size)
        forms[f"fla chunks of {size}"] = partial(fla["naive_chunk_kda"], chunk_size=size)
    return {
        name: partial(form, initial_state=None, output_final_state=True)
        for name, form in forms.items()
    }


def state_products(dtype: torch.dtype, chunk: int = 32) -> Callable[[], None]:
    """What no chunked form can avoid: reading the state with q and k, and writing to it."""
    state, rows = (torch.zeros(HEADS, n, WIDTH, dtype=dtype) for n in (WIDTH, 2 * chunk))

    def run() -> None:
        for _ in range(TOKENS // chunk):
            state.baddbmm_(rows[:, :chunk].mT, rows.bmm(state)[:, chunk:])

    return run


def compare(strongest: float) -> None:
    single = inputs(strongest)
    double = [x.double() for x in single]
    expected = recurrent_kda(*double)
    runs = {name: partial(form, *single) for name, form in peers().items()}
    runs |= {"float32": partial(chunked_kda, *single), "float64": partial(chunked_kda, *double)}
    times = {}
    for name, run in runs.items():
        cost = cost_of(run)
        times[name], tolerance = cost.seconds, {"float64": 1e-12, "float32": 1e-5}.get(name, 1e-2)
        for ours, theirs in zip(expected, cost.result, strict=True):
            require_agreement(name, theirs.flatten(2), ours.flatten(2), tolerance)
    rivals = sorted(times.keys() - set(OURS), key=times.__getitem__)[:2]
    floors = {f"{name} state products": state_products(getattr(torch, name)) for name in OURS}
    times |= race({name: runs[name] for name in [*rivals, *OURS]} | floors, rounds=5)
    for name, seconds in times.items():
        show(name, f"{seconds * 1e3:.0f} ms")
    fastest = min(rivals, key=times.__getitem__)
    for name in OURS:
        ratio = times[fastest] / times[name]
        show(f"{name} over {fastest}", f"{ratio:.1f}x")
        show_profile(name, runs[name], most=8)


def main() -> None:
    heading(f"KDA, {TOKENS} tokens, {HEADS} heads of {WIDTH}")
    for label, strongest in DECAYS.items():
        print(f"log decays from 0 to -{strongest:g} ({label})")
        compare(strongest)


if __name__ == "__main__":
    main()
