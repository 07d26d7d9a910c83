"""The judge on the top five log-probabilities alone, in bfloat16, beside two tests in use."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import kimi_ref
from benchmarks.detection.effects import running
from benchmarks.detection.engines import AUTOCAST
from benchmarks.detection.faults import FAULTS
from benchmarks.detection.inputs import inputs_of
from benchmarks.detection.models import FROM_SCRATCH, SEEDED, WITH_KDA, golden_model
from benchmarks.detection.recipes import Recipe, recipe_of
from kimi_ref.model import Kimi
from kimi_ref.parity.anchoring.reading import align
from kimi_ref.parity.dumps import open_dump
from kimi_ref.parity.mistakes import MISTAKES, plant
from kimi_ref.parity.outputs.verdict import outputs_of
from kimi_ref.weights.part import Part

TOP = 5
LARGE = 2.0  # times the round-off of some group's median token
GROUP = 32  # tokens, at least
KL_BOUND = 0.008  # the loosest of SGLang's own


@dataclass(frozen=True, kw_only=True)
class OutputResult:
    id: str
    weights: str
    verdict: str
    size: float = 0.0  # how far the fault moves the group that it moves most, over its round-off
    named: bool = False
    top_k_fails: bool
    kl_fails: bool
    seconds: float


def output_ids(first: int, seeds: int, honest: int) -> Iterator[str]:
    """As in the other suites; and m:NAME:N for a mistake of the catalogue."""
    numbers = (n for n in range(first, first + 2 * honest) if n % 50 != 49)  # a tower has no head
    yield from (f"h{n}" for _, n in zip(range(honest), numbers, strict=False))
    draws = [first + (6, 7, 0, 1, 2, 3, 4, 5)[n % 8] + n // 8 * 8 for n in range(seeds)]
    ids = (f"f:{name}:{n}" for n in draws for name in FAULTS)
    yield from (x for x in ids if recipe_of(x).model != "siglip")
    shown = [name for name, x in MISTAKES.items() if x.needs in (None, "steps")]
    yield from (f"m:{name}:{first + n}" for n, name in enumerate(shown))


def _mistaken(name: str, number: int) -> Recipe | None:
    """On the first of some drawn weights that have the mechanism."""
    draw = random.Random(f"{name} {number}")
    trained = draw.sample(FROM_SCRATCH, 2) if number % 4 == 0 else []
    for model in [*trained, *draw.sample(SEEDED, len(SEEDED))]:
        golden = golden_model(model)
        if MISTAKES[name].sites(golden, "", golden.config):
            harsh = recipe_of(f"h{number}").edits if model in WITH_KDA else ()
            return Recipe(model=model, edits=harsh[:1], seed=number)
    return None


def _logprobs(model: Kimi, inputs: dict[str, Tensor]) -> Tensor:
    return kimi_ref.trace(model, "logits", **inputs)["logits"].double().log_softmax(-1)


def _size(golden: Kimi, dump: dict[str, Tensor], right: Tensor, *others: Tensor) -> float:
    """`others` are the faulty run in float64 and the honest one in bfloat16."""
    ids = right.topk(TOP).indices
    moved, noise = ((x - right).gather(-1, ids).square().mean(-1).sqrt().flatten() for x in others)
    (outputs,) = outputs_of(align(golden, open_dump(dump), Part()))
    members = [0 * outputs.tokens, *(grouping.member for grouping in outputs.groupings())]
    groups = (outputs.tokens[x == n] for x in members for n in range(int(x.max()) + 1))
    return max(float(moved[x].median() / noise[x].median()) for x in groups if len(x) >= GROUP)


def _baselines(theirs: Tensor, right: Tensor, ids: Tensor) -> dict[str, bool]:
    """vLLM's test stops at each request's first differing token. SGLang's takes the mean of
    e^r - 1 - r, here at tokens that are sampled from the port."""
    own, ours = theirs.topk(TOP).indices, right.topk(TOP).indices
    differs = own[..., 0] != ours[..., 0]
    first = differs & (differs.cumsum(1) == 1)
    listed = (own[..., :1] == ours).any(-1) & (ours[..., :1] == own).any(-1)
    chances = theirs.exp().nan_to_num(1).flatten(0, 1)
    sampled = chances.multinomial(1, generator=torch.Generator().manual_seed(0)).view(*ids.shape, 1)
    r = (right - theirs).gather(-1, sampled)
    return {
        "top_k_fails": bool((first & ~listed).any()),
        "kl_fails": not float((r.exp() - 1 - r).mean()) < KL_BOUND,
    }


def output_trial(trial_id: str, device: str = "cpu") -> tuple[Kimi, Recipe, dict, dict] | None:
    """The golden model, the recipe, the dump and what is known of it."""
    kind, *rest = trial_id.split(":")
    mistake = rest[0] if kind == "m" else None
    if not (recipe := _mistaken(rest[0], int(rest[1])) if mistake else recipe_of(trial_id)):
        return None
    recipe = replace(recipe, precision="bfloat16")
    golden = golden_model(recipe.model, recipe.edits, recipe.seed, device)
    inputs = inputs_of("outputs", golden.config, recipe.seed, recipe.model)

    def run(recipe: Recipe, faulty: bool) -> Tensor:
        recipe = recipe if faulty else replace(recipe, fault=None)
        with running(recipe, plant(golden, mistake) if mistake and faulty else golden) as port:
            return _logprobs(port, inputs)

    theirs = run(recipe, True)
    right = _logprobs(golden, {n: x for n, x in inputs.items() if n != "step_lengths"})
    top = theirs.float().topk(TOP)
    dump = inputs | {"top_ids": top.indices, "top_logprobs": top.values}
    known: dict = _baselines(theirs, right, inputs["input_ids"])
    if mistake or recipe.fault:
        exact = run(replace(recipe, precision="float64", arithmetic=()), True)
        known["size"] = _size(golden, dump, right, exact, run(recipe, False))
    return golden, recipe, dump, known


def judged_outputs(trial_id: str, device: str = "cpu") -> OutputResult | None:
    start = time.process_time()
    if not (trial := output_trial(trial_id, device)):
        return None
    golden, recipe, dump, known = trial
    declare, naming = {AUTOCAST} & set(recipe.arithmetic), trial_id.startswith("m:")
    report = kimi_ref.diff(
        golden,
        dump,
        precision="bfloat16",
        declare=declare,
        diagnose=naming and known["size"] >= LARGE,
    )
    return OutputResult(
        id=trial_id,
        weights=recipe.weights,
        verdict=report.verdict,
        named=naming and trial_id.split(":")[1] in report.diagnosis,
        seconds=time.process_time() - start,
        **known,
    )


def print_outputs(found: Sequence[OutputResult | None]) -> None:
    results = list(filter(None, found))

    def row(label: str, some: list[OutputResult], ours: Callable[[OutputResult], bool]) -> None:
        tests = (ours, lambda x: x.top_k_fails, lambda x: x.kl_fails)
        counts = [str(sum(map(test, some))) for test in tests]
        counts[1:] = counts[1:] if label.endswith("fail") else ["", ""]
        print(f"| {label} | {len(some)} | {' | '.join(counts)} |")

    def of(kind: str, large: bool | None = None) -> list[OutputResult]:
        return [x for x in results if x.id[0] == kind and large in (None, x.size >= LARGE)]

    failing = partial(row, ours=lambda x: x.verdict == "fail")
    print(f"\n| Top {TOP} | Runs | Ours | vLLM's top-k test | KL over {KL_BOUND} |")
    print("|---" * 5 + "|")
    failing("Large faults that fail", of("f", True))
    for weights in sorted({x.weights for x in results}):
        failing(
            f"... those on {weights} weights that fail",
            [x for x in of("f", True) if x.weights == weights],
        )
    failing("Smaller faults that fail", of("f", False))
    failing("Large known mistakes that fail", of("m", True))
    row("... and that are named", of("m", True), lambda x: x.named)
    failing("Honest runs that fail", of("h"))
    row("Honest runs that are inconclusive", of("h"), lambda x: x.verdict == "inconclusive")
    missed = [x for x in of("f", True) if x.verdict != "fail"] + [
        x for x in of("m", True) if not x.named
    ]
    print()
    for x in missed + [x for x in of("h") if x.verdict != "pass"]:
        print(f"- `{x.id}`: {x.verdict}, size {x.size:.1f}, {x.weights} weights")
