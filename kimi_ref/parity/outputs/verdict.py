"""The verdict on a dump's outputs, beside twins that each choose their own experts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor

from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.anchoring.coverage import stretch_of
from kimi_ref.parity.arithmetic.declarations import DECLARATIONS
from kimi_ref.parity.arithmetic.twins import GOLDEN, Arithmetic
from kimi_ref.parity.judge.choice_tests import ChoiceStage
from kimi_ref.parity.judge.choices import Choice
from kimi_ref.parity.judge.distribution import Grouping, TokenStage, token_tests
from kimi_ref.parity.judge.noise import tail_for
from kimi_ref.parity.judge.stage import HUGE
from kimi_ref.parity.outputs.naming import explain_outputs
from kimi_ref.parity.outputs.scores import Logprobs, Outputs
from kimi_ref.parity.report.results import (
    FAR,
    Failure,
    Findings,
    Measure,
    Status,
    TapResult,
    TokenErrors,
)
from kimi_ref.parity.run.taps import Tap

# As for a stage: rough twins -> the budgets past which more of them would not help.
HOPELESS = {0: 8.0, 2: 1.5, 6: 1.0}
VAGUE = 0.5  # of an unrelated model's error: with a budget this large, a pass would mean little
TAIL = tail_for(30)  # about so many groups are asked about
TOO_FEW = "outputs alone need"
MISROUTED = 4.0  # times the worst error of a twin's scores

F = TypeVar("F", bound=Findings)


def outputs_of(dump: AlignedDump) -> Iterator[Outputs]:
    """The log-probabilities, if the dump has any, and the logits, if no tap comes before them."""
    graph = dump.graph
    in_text = [x for x in graph.taps.values() if graph.order[x.name] > graph.order[graph.embedded]]
    heads = [tap for tap in graph.judged if tap.rows == "logits" and tap.kind == "output"]
    if heads and [x for x in in_text if x.carries_stream and x not in heads] == []:
        yield Outputs(dump, heads[0])
    if scores := [tap for tap in graph.judged if tap.kind == "scores"]:
        yield Logprobs(dump, next((x for x in scores if x.name != "top_ids"), scores[0]))


def _worst_of_each(answers: Sequence[tuple[Measure, Tensor]]) -> tuple[Measure, ...]:
    ranked = sorted((measure for measure, _ in answers), key=lambda measure: measure.share)
    return tuple({measure.test: measure for measure in ranked}.values())


def _status(stage: TokenStage, tests: Sequence[Measure], scale: float, anchored: bool) -> Status:
    if any(measure.share > 1 for measure in tests):
        return "fail"
    budgets = (x.budget for x in tests if x.test in ("median token", "lone token"))
    is_sharp = (anchored or stage.has_enough) and min(budgets) <= VAGUE * scale
    return "pass" if is_sharp else "inconclusive"


class OutputVerdict:
    """One set of outputs, in one assumed arithmetic."""

    def __init__(self, outputs: Outputs, honest: Arithmetic) -> None:
        self.outputs, self.honest, golden = outputs, honest, outputs.golden
        self.errors, self.groupings = (
            outputs.residual(golden).norm(dim=1).cpu(),
            outputs.groupings(),
        )
        self._twins: list[tuple[dict[str, Choice], Tensor]] = []
        self._reach: float | None = None
        for rough, hopeless in HOPELESS.items():
            self.stage = self._stage(rough)
            self.answers = token_tests(self.stage)
            share = max(measure.share for measure, _ in self.answers)
            lone = [m.test for m, _ in self.answers if m.share > 1] == ["lone token"]
            if lone and rough:  # it may have taken another expert, where no twin did
                self.stage = replace(self.stage, reach=self._reach_of_ties())
                self.answers = token_tests(self.stage)
                share = max(measure.share for measure, _ in self.answers)
            # The plain twin's errors may have been small by luck, if there are few tokens.
            short = not (self.stage.has_enough or rough or outputs.anchored)
            if (share <= 1 and not short) or (share > hopeless and not lone and not short):
                break

    def _stage(self, rough: int) -> TokenStage:
        outputs = self.outputs
        while len(self._twins) <= rough:
            # Seeds of the form 4n + 1 take KDA token by token, which long runs cannot afford.
            seed = [None, 0, 3, 2, 7, 1, 4][len(self._twins)]
            run = outputs.run(twin := replace(self.honest, rough=seed, joined=True))
            errors = outputs.residual(outputs.golden, outputs.values(run, twin)).norm(dim=1)
            self._twins.append((run.choices, errors.where(errors < HUGE, 0).cpu()))
        twins = torch.stack([errors for _, errors in self._twins])
        quantised = any(DECLARATIONS[name].quantises for name in self.honest.declared)
        plain = self.honest.dtypes["text"].itemsize == 2 and not quantised
        return TokenStage(self.errors, twins, self.groupings, outputs.floor, TAIL, plain)

    def _choices(self, name: str) -> ChoiceStage:
        dump, twins = self.outputs.dump, [choices[name] for choices, _ in self._twins]
        golden, real = self.outputs.golden_run.choices[name], dump.frames["tokens"].real
        return ChoiceStage(golden, twins, real, self.honest.dtypes["text"], TAIL)

    def _reach_of_ties(self) -> float:
        """The worst token's error when every open near-tie goes the other way."""
        outputs = self.outputs
        if self._reach is None:
            names = outputs.golden_run.choices.keys() - outputs.dump.graph.taps.keys()
            margins = {name: self._choices(name).margins for name in names}
            flips = {n: partial(Choice.with_ties_flipped, margin=x) for n, x in margins.items()}
            values = outputs.values(outputs.run(GOLDEN, flips), GOLDEN) if flips else outputs.golden
            self._reach = float(outputs.residual(outputs.golden, values).norm(dim=1).max())
        return self._reach

    @cached_property
    def result(self) -> TapResult:
        outputs, stage, tests = self.outputs, self.stage, _worst_of_each(self.answers)
        status = _status(stage, tests, outputs.scale, outputs.anchored)
        whole = next((x for x in tests if x.test == "median token"), tests[-1])
        return TapResult(
            name=outputs.dump.source.spelling(outputs.tap.name),
            tap=outputs.tap.name,
            status=status,
            error=whole.error if whole.error < HUGE else torch.inf,
            budget=whole.budget,
            typical_error=whole.error if whole.error < HUGE else torch.inf,
            typical_budget=whole.budget,
            rows=len(self.errors),
            rows_over=len(self.wrong_tokens()) if status == "fail" else 0,
            taps_to_add=self._taps_to_add() if status != "pass" else (),
            stretch=stretch_of(outputs.dump, outputs.dump.graph.stage(outputs.tap, 0)),
            tests=tests,
        )

    def doubt(self) -> str | None:
        """Why the outputs alone give no verdict."""
        count, needed = self.stage.distinct(), self.stage.tokens_needed
        if self.result.status != "inconclusive":
            return None
        if count < needed and not self.outputs.anchored:
            return f"{TOO_FEW} {needed:,} tokens, and these have {count:,} that differ"
        return "round-off alone moves these outputs too far for a pass to mean anything"

    def routes(self, tap: Tap) -> TapResult:
        """A choice that the runs followed. Round-off moves its scores as far as the outputs."""
        stage, dump = self._choices(tap.name), self.outputs.dump
        held, shortfalls = dump.frame(tap).held, stage.shortfalls
        budget = MISROUTED / 2 * float(stage.margins[held].max())
        worst = Measure("choice", "the worst row", float(shortfalls[held].max()), budget, budget)
        return TapResult(
            name=dump.source.spelling(tap.name),
            tap=tap.name,
            status="fail" if worst.share > 1 else "pass",
            error=worst.error,
            budget=budget,
            rows=int(held.sum()),
            rows_over=int((shortfalls[held] > budget).sum()),
            flips=int((stage.flipped & held & (shortfalls <= budget)).sum()),
            tests=(worst,),
        )

    def _taps_to_add(self) -> tuple[str, ...]:
        graph, first = self.outputs.dump.graph, self.outputs.first
        taps = (x for x in graph.in_order if x.standard and x.unit >= first and graph.runs(x.unit))
        return tuple(x.name for x in taps if x.name not in graph.taps and x.name != "logits")

    def wrong_tokens(self) -> Tensor:
        return torch.cat([tokens for measure, tokens in self.answers if measure.share > 1]).unique()

    def _pattern(self) -> Iterator[str]:
        if broken := int((self.errors >= HUGE).sum()):
            yield f"NaN or infinity in {broken} tokens; leave positions out with logit_positions"

        def ratio(tokens: Tensor) -> float:
            usual = max(float(self.stage.twins[0, tokens].median()), self.stage.floor)
            return float(self.errors[tokens].median()) / usual

        for kind, groups in self.stage.groups():
            tests = (f"median {kind}", *(f"{how} {kind}s" for how in FAR))
            wrong = {x.where: None for x, _ in self.answers if x.test in tests and x.share > 1}
            if kind != "token" and wrong:
                right = [x for x, tokens in groups if x not in wrong and ratio(tokens) < 2]
                lists = (
                    ", ".join([*names][:4]) + ", ..." * (len(names) > 4) for names in (wrong, right)
                )
                yield (
                    "wrong in {}; not in {}".format(*lists) if right else f"wrong in {next(lists)}"
                )
        if not broken:
            times = ratio(self.wrong_tokens())
            yield f"the median wrong token is off by {times:.3g} times plain round-off"

    def failure(self, diagnose: bool) -> Failure:
        wrong, finite = self.wrong_tokens(), self.errors.max() < HUGE
        named = (
            explain_outputs(self.outputs, self.honest, self.stage, wrong)
            if diagnose and finite
            else ()
        )
        return Failure(
            name=self.outputs.dump.source.spelling(self.outputs.tap.name),
            size=float(self.errors[wrong].median()) / self.outputs.scale if finite else torch.inf,
            explanations=named,
            pattern=tuple(self._pattern()),
        )

    def evidence(self) -> TokenErrors:
        stage = self.stage
        return TokenErrors(
            tap=self.outputs.tap.name,
            unit=self.outputs.unit,
            errors=stage.errors.tolist(),
            twins=stage.twins.tolist(),
            floor=stage.floor,
            scale=self.outputs.scale,
            plain_16_bits=stage.plain_16_bits,
        )


def _pass_together(runs: Sequence[TokenErrors]) -> bool:
    """Whether the tokens of several runs pass as one, each run being a group."""
    count = min(len(run.twins) for run in runs)
    errors = torch.tensor([error for run in runs for error in run.errors])
    twins = torch.cat([torch.tensor(run.twins[:count]) for run in runs], 1)
    member = torch.tensor([n for n, run in enumerate(runs) for _ in run.errors])
    floor, scale = max(run.floor for run in runs), min(run.scale for run in runs)
    stage = TokenStage(
        errors,
        twins,
        [Grouping("run", "run {}".format, member)],
        floor,
        TAIL,
        runs[0].plain_16_bits,
    )
    # Each run has held its own worst token to what its own near-ties can do.
    tests = [measure for measure, _ in token_tests(stage) if measure.test != "lone token"]
    return _status(stage, tests, scale, False) == "pass"


def passed_together(reports: Sequence[F]) -> list[F]:
    """The same reports, in which those that lack only tokens pass if all the tokens together do."""
    short = [report for report in reports if (report.doubt or "").startswith(TOO_FEW)]
    groups = [short, [x for x in reports if x.tokens and x.verdict != "fail"]] if short else []
    if not any(_pass_together([x for report in some for x in report.tokens]) for some in groups):
        return list(reports)

    def passed(report: F) -> F:
        judged = {tokens.tap for tokens in report.tokens}
        taps = [replace(x, status="pass") if x.tap in judged else x for x in report.taps]
        return replace(report, taps=tuple(answered_by_outputs(taps)), doubt=None)

    return [passed(x) if x in short and x.verdict != "fail" else x for x in reports]


def answered_by_outputs(taps: Sequence[TapResult]) -> list[TapResult]:
    """Outputs that pass answer for a cache or a route that is too noisy to be judged itself."""
    aside = re.compile(r"\.(cache\.\w+|topk_\w+)$")
    unclear = (x.status == "inconclusive" and aside.search(x.tap) for x in taps)
    pairs = zip(taps, unclear, strict=True)
    return [TapResult(name=x.name, tap=x.tap, status="given") if no else x for x, no in pairs]
