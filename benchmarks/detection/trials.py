"""One run of an honest or a faulty port, and what the judge and two baselines make of it."""

import random
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

import kimi_ref
from benchmarks.detection.inputs import traffic_inputs
from benchmarks.detection.ports import every_tap, honest_port
from kimi_ref.model import Kimi
from kimi_ref.parity.mistakes import MISTAKES, plant
from kimi_ref.parity.probes.combined import probing_inputs
from kimi_ref.parity.run.taps import tap_table
from kimi_ref.presets import RELEASES, get_preset
from kimi_ref.settings import replace_field

GROUPED = "kimi-k2, grouped"  # no release has several expert groups
MODELS = (*RELEASES, GROUPED)
MUST_SHOW = {"float32": 1e-4, "bfloat16": 0.03}
Dump = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    model: str
    seed: int
    precision: str
    mistake: str | None = None
    effect: float = 0.0  # of the mistake on the first tap that it changes
    verdict: str
    located: bool = False
    diagnosis: tuple[str, ...] = ()
    budget_used: float
    nmse_fails: bool
    twice_honest_fails: bool

    @property
    def must_show(self) -> bool:
        return self.effect > MUST_SHOW[self.precision]


@lru_cache(maxsize=4)
def model_of(name: str, seed: int, precision: str = "float64") -> Kimi:
    preset = get_preset(f"{name.partition(',')[0]}-tiny")
    if name == GROUPED:
        moe = replace(preset.config.text.moe, experts=12, groups=4, top_groups=2)
        preset = replace(preset, config=replace_field(preset.config, "text.moe", moe))
    return kimi_ref.load(preset, getattr(torch, precision), seed=seed)


def mistakes_of(name: str) -> list[str]:
    model = model_of(name, 0)
    return [mistake.name for mistake in MISTAKES.values() if mistake.sites(model, "", model.config)]


def _inputs(model: Kimi, seed: int, needs: str | None) -> Dump:
    """The probing set; or its first prompt alone; or that, packed or padded before decoding."""
    if needs == "traffic":
        return traffic_inputs(model.config, seed)
    inputs = probing_inputs(model.config, seed)
    if needs == "padding":
        inputs["attention_mask"] = inputs["attention_mask"].flip(1).roll(-3, 1)
    elif needs != "steps":
        del inputs["attention_mask"], inputs["step_lengths"]
        inputs["input_ids"] = inputs["input_ids"][:1]
    if needs == "packing":
        length = inputs["input_ids"].shape[1]
        inputs["cu_seqlens"] = torch.tensor([0, length - 21, length - 20, length])
    return inputs


def drawn_inputs(model: Kimi, seed: int) -> Dump:
    """Short prompts leave a budget the fewest rows to go by, so they are drawn most often."""
    draw = random.Random(seed)
    if draw.random() < 0.5:
        return _inputs(model, seed, draw.choice([None, "steps", "padding", "packing"]))
    length = draw.choice([1, 2, 3, 5, 9, 17, 33, 64, 65, 150])
    generator = torch.Generator().manual_seed(seed)
    inputs = {
        "input_ids": torch.randint(250, (draw.choice([1, 1, 3]), length), generator=generator)
    }
    if length > 2 and draw.random() < 0.5:
        inputs["step_lengths"] = torch.tensor([length - 2, 1, 1])
    return inputs


def _rows(dump: Dump, name: str) -> Tensor:
    """A tap without its padding."""
    value, mask = dump[name], dump.get("attention_mask")
    if name.endswith("topk_weight"):
        value = value.gather(-1, dump[name.replace("_weight", "_idx")].argsort(-1))
    value = (value.sort(-1).values if name.endswith("topk_idx") else value).double()
    is_text = mask is not None and not name.startswith(("vision", "mm_", "multi_"))
    return value.reshape(mask.numel(), -1)[mask.flatten() == 1] if is_text else value


def _distance(dump: Dump, truth: Dump, name: str = "logits") -> float:
    return float((_rows(dump, name) - _rows(truth, name)).norm() / _rows(truth, name).norm())


def _baselines(dump: Dump, truth: Dump, plain: Dump) -> dict[str, bool]:
    error = _distance(dump, truth)
    return {
        "nmse_fails": not error**2 < 0.01,
        "twice_honest_fails": not error <= 2 * _distance(plain, truth),
    }


def honest_trial(name: str, seed: int, precision: str) -> Outcome:
    golden, plain = model_of(name, seed // 4), model_of(name, seed // 4, precision)
    inputs, port = drawn_inputs(golden, seed), honest_port(plain, f"{name} {seed} {precision}")
    every = every_tap(golden)
    dump = kimi_ref.trace(port, every if seed % 2 else "standard", **inputs)
    report = kimi_ref.diff(golden, dump, diagnose=False)
    return Outcome(
        model=name,
        seed=seed,
        precision=precision,
        verdict=report.verdict,
        budget_used=report.budget_used,
        **_baselines(dump, *(kimi_ref.trace(m, "logits", **inputs) for m in (golden, plain))),
    )


@lru_cache(maxsize=16)
def _right_run(name: str, seed: int, precision: str, needs: str | None) -> Dump:
    model = model_of(name, seed, precision)
    return kimi_ref.trace(model, **_inputs(model, seed, needs))


def _up_to(dump: Dump, golden: Kimi, tap: str) -> Dump:
    """Later layers have no say in the first failure, and judging them would triple the time."""
    table = tap_table(golden.config)
    return {n: v for n, v in dump.items() if n not in table or table[n].unit <= table[tap].unit}


def faulty_trials(name: str, seed: int, mistake: str) -> list[Outcome]:
    """The right tap is the first that the mistake changes in float64, where nothing else does."""
    golden, needs = model_of(name, seed), MISTAKES[mistake].needs
    inputs, truth = _inputs(golden, seed, needs), _right_run(name, seed, "float64", needs)
    exact = kimi_ref.trace(plant(golden, mistake), **inputs)
    changed = [tap for tap in exact if tap not in inputs and _distance(exact, truth, tap) > 1e-11]
    effect = _distance(exact, truth, changed[0]) if changed else 0.0
    if changed and changed[0].endswith("topk_idx"):  # how far outside the top k its choices lie
        exactly = kimi_ref.diff(golden, _up_to(exact, golden, changed[0]), diagnose=False)
        effect = min(1.0, next(tap.error for tap in exactly.taps if tap.name == changed[0]))
    outcomes = []
    for precision, must_show in MUST_SHOW.items():
        dump = kimi_ref.trace(plant(model_of(name, seed, precision), mistake), **inputs)
        judged = _up_to(dump, golden, changed[0]) if effect > must_show else dump
        report = kimi_ref.diff(golden, judged)
        outcome = Outcome(
            model=name,
            seed=seed,
            precision=precision,
            mistake=mistake,
            effect=effect,
            verdict=report.verdict,
            located=report.first_failure in changed[:1],
            diagnosis=tuple(report.diagnosis),
            budget_used=report.budget_used,
            **_baselines(dump, truth, _right_run(name, seed, precision, needs)),
        )
        outcomes.append(outcome)
    return outcomes
