"""The judge on training steps, beside a check of the gradient's norm and one of cosines.

How far a fault moves a gradient is measured without the judge. The float64 model is fed an honest
port's taps and its gradient at the branch's output, with the fault and without.
"""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import kimi_ref
from benchmarks.detection.backward_faults import (
    BACKWARD_FAULTS,
    branches,
    plant_backward,
    with_fault,
)
from benchmarks.detection.effects import ABOVE_ROUND_OFF, LARGE, running
from benchmarks.detection.engines import AUTOCAST
from benchmarks.detection.inputs import inputs_of
from benchmarks.detection.models import FROM_SCRATCH, SEEDED, golden_model
from benchmarks.detection.recipes import SIZES, Recipe, drawn_edits, recipe_of
from kimi_ref.fast.attention import fused_attention
from kimi_ref.model import Kimi
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.edits import find
from kimi_ref.parity.run.taps import hook, tap_table
from kimi_ref.text.mla import MLA

Tensors = dict[str, Tensor]
NORM, COSINE = 0.01, 0.99  # the whole gradient's norm within 1%; each parameter's cosine
FUSED = "torch's fused attention"  # whose backward pass is a real kernel's


@dataclass(frozen=True, kw_only=True)
class StepResult:
    id: str
    weights: str
    verdict: str
    tap: str | None
    large: bool = False
    located: bool = False
    norm_fails: bool
    cosine_fails: bool
    seconds: float


def step_ids(first: int, seeds: int, honest: int) -> Iterator[str]:
    yield from (f"b:{name}:{n}" for n in range(first, first + seeds) for name in BACKWARD_FAULTS)
    numbers = (n for n in range(first, first + 2 * honest) if n % 50 != 49)  # a tower has no loss
    yield from (f"h{n}" for _, n in zip(range(honest), numbers, strict=False))


def step_recipe(trial_id: str) -> Recipe:
    """Of every four draws of a fault, the last is on trained weights that have the mechanism."""
    number = int(trial_id.rpartition(":")[2].removeprefix("h"))
    draw, honest = random.Random(trial_id), recipe_of(f"h{number}")
    if trial_id.startswith("b:"):
        name, honest = trial_id.split(":")[1], recipe_of(f"h{draw.randrange(10**6)}")
        trained = draw.sample(FROM_SCRATCH, 2) if number % 4 == 3 else []
        models = [*trained, *draw.sample(SEEDED, len(SEEDED))]
        model = next(x for x in models if branches(golden_model(x), name))
        gain = 1 + draw.choice([-1, 1]) * draw.choice(SIZES)
        honest = replace(
            honest, model=model, edits=drawn_edits(model, draw), inputs="batch", gain=gain
        )
    arithmetic = [x for x in honest.arithmetic if x != "absorbed-mla"]  # no trainer's
    arithmetic += [FUSED] if AUTOCAST not in arithmetic and draw.random() < 0.5 else []
    precision = "float32" if honest.precision == "float32" else "bfloat16"
    return replace(honest, precision=precision, arithmetic=tuple(arithmetic))


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float, visible: object) -> Tensor:
    wide = F.pad(v, (0, k.shape[-1] - v.shape[-1])) if v.shape[-1] < k.shape[-1] else v
    return fused_attention(q, k, wide, scale, visible(slice(None)))[..., : v.shape[-1]]


@contextmanager
def _port(recipe: Recipe, golden: Kimi) -> Iterator[Kimi]:
    others = tuple(x for x in recipe.arithmetic if x != FUSED)
    with running(replace(recipe, arithmetic=others), golden) as port:
        for mla in find(port, MLA) if FUSED in recipe.arithmetic else ():
            mla.core.fn = _fused
        yield port


def _fed(golden: Kimi, honest: Tensors, branch: str) -> Kimi:
    def feed(name: str, value: Tensor) -> Tensor:
        given = honest[name].to(value.dtype).view_as(value)
        out = given + (value - value.detach()) if value.is_floating_point() else given
        if name == branch and out.requires_grad:
            out.register_hook(lambda g: honest[f"{name}.grad"].to(g).view_as(g))
        return out

    model = copy_of(golden)
    for name, tap in tap_table(golden.config).items():
        if name in honest and not tap.of_indexer:
            hook(model, tap, partial(feed, name))
    return model


def _is_large(golden: Kimi, inputs: Tensors, honest: Tensors, name: str, recipe: Recipe) -> bool:
    """In one of the branch's parameters, in one expert, or at the tap that the branch reads."""
    branch = plant_backward(copy_of(golden), name, recipe.gain, recipe.seed)
    right = kimi_ref.trace(_fed(golden, honest, branch), gradients=True, **inputs)
    plant_backward(faulty := _fed(golden, honest, branch), name, recipe.gain, recipe.seed)
    wrong = with_fault(kimi_ref.trace(faulty, gradients=True, **inputs), name, recipe.gain, branch)
    keys = [
        x for x in right if x.startswith(_owners(branch)) and x.endswith(".grad") and x in honest
    ]
    for key in (key for key in keys if key != f"{branch}.grad"):
        pieces = len(right[key]) if ".experts." in key else 1
        exact, *others = (x[key].double().reshape(pieces, -1) for x in (right, wrong, honest))
        moved, noise = ((x - exact).norm(dim=1) / exact.norm(dim=1) for x in others)
        if ((moved > LARGE) & (moved > ABOVE_ROUND_OFF * noise)).any():
            return True
    return False


def _owners(branch: str) -> tuple[str, ...]:
    """The starts of the names of a branch's own gradients, and of the one at its input."""
    layer, _, leaf = branch.rpartition(".")
    norms = {"self_attn": "input_layernorm", "mlp": "post_attention_layernorm"}
    norm = norms.get(leaf.replace("block_sparse_moe", "mlp"))
    return (
        f"{branch}.",
        f"{layer}.{norm}.grad" if norm else "vision_tower.grad" if not layer else f"{branch}.",
    )


def _baselines(golden: Kimi, step: Tensors, inputs: Tensors) -> dict[str, bool]:
    """Both hold the step against a float64 step of its own, as users do."""
    right = kimi_ref.trace(golden, "logits", gradients=True, **inputs)
    keys = [key for name, _ in golden.named_parameters() if (key := f"{name}.grad") in right]
    pairs = [(step[x].double().flatten(), right[x].flatten()) for x in keys if right[x].any()]
    norms = [torch.cat(side).norm() for side in zip(*pairs, strict=True)]
    cosines = torch.stack([torch.cosine_similarity(*pair, 0, 1e-150) for pair in pairs])
    return {
        "norm_fails": not abs(norms[0] / norms[1] - 1) < NORM,
        "cosine_fails": not cosines.min() > COSINE,
    }


def step_trial(trial_id: str) -> tuple[Kimi, Tensors, Tensors, str | None, bool]:
    """The golden model, the inputs, the step, the faulty branch, and whether the fault is large."""
    recipe = step_recipe(trial_id)
    golden = golden_model(recipe.model, recipe.edits, recipe.seed)
    kind = "prompt" if recipe.inputs == "short" and recipe.seed % 2 else recipe.inputs
    inputs = inputs_of(kind, golden.config, recipe.seed, recipe.model)
    inputs.pop("step_lengths", None)
    if inputs["input_ids"].shape[1] == 1:  # no token would have a label
        inputs["input_ids"] = inputs["input_ids"].repeat(1, 2)
    with _port(recipe, golden) as port:
        honest = kimi_ref.trace(port, gradients=True, **inputs)
    if not trial_id.startswith("b:"):
        return golden, inputs, honest, None, False
    with _port(recipe, golden) as port:
        branch = plant_backward(port, name := trial_id.split(":")[1], recipe.gain, recipe.seed)
        step = with_fault(kimi_ref.trace(port, gradients=True, **inputs), name, recipe.gain, branch)
    return golden, inputs, step, branch, _is_large(golden, inputs, honest, name, recipe)


def judged_step(trial_id: str) -> StepResult:
    start, recipe = time.process_time(), step_recipe(trial_id)
    golden, inputs, step, branch, large = step_trial(trial_id)
    declare = {AUTOCAST} & set(recipe.arithmetic)
    report = kimi_ref.diff(golden, step, declare=declare, diagnose=False)
    doubted = next((tap.name for tap in report.taps if tap.status == "inconclusive"), None)
    first = report.first_failure
    return StepResult(
        id=trial_id,
        weights=recipe.weights,
        verdict=report.verdict,
        tap=first or doubted,
        large=large,
        located=bool(branch and first and first.startswith(_owners(branch))),
        **_baselines(golden, step, inputs),
        seconds=time.process_time() - start,
    )


def print_steps(results: Sequence[StepResult]) -> None:
    def row(label: str, some: list[StepResult], ours: int, peers: bool = True) -> None:
        counts = [sum(x.norm_fails for x in some), sum(x.cosine_fails for x in some)]
        cells = [label, len(some), ours, *(counts if peers else ["", ""])]
        print(f"| {' | '.join(map(str, cells))} |")

    honest = [x for x in results if x.id.startswith("h")]
    large = [x for x in results if x.large]
    small = [x for x in results if x.id.startswith("b:") and not x.large]
    print(f"\n| Training steps | Runs | Ours | Norm off by {NORM:.0%} | A cosine under {COSINE} |")
    print("|---" * 5 + "|")
    groups = {"Large faults that fail (ours: where they start)": large}
    groups |= {
        f"... on {w} weights": [x for x in large if x.weights == w]
        for w in sorted({x.weights for x in large})
    }
    for label, some in (groups | {"Smaller faults that fail": small}).items():
        row(label, some, sum(x.located for x in some))
    row("Honest steps that fail", honest, sum(x.verdict == "fail" for x in honest))
    unclear = [x for x in honest if x.verdict == "inconclusive"]
    row("Honest steps that are inconclusive", honest, len(unclear), peers=False)
    print(f"\n{len(results):,} trials took {sum(x.seconds for x in results):.0f} CPU-seconds.\n")
    for x in [x for x in large if not x.located] + [x for x in honest if x.verdict != "pass"]:
        print(f"- `{x.id}`: {x.verdict} at {x.tap}, {x.weights} weights")
