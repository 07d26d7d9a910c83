"""The verdict on one gradient: the tests of a stage, on each of its views."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from kimi_ref.common.precision import wide
from kimi_ref.parity.anchoring.components import components_of
from kimi_ref.parity.anchoring.verdicts import HOPELESS, LONE_ROWS, NARROW, VAGUE_BRANCH
from kimi_ref.parity.arithmetic.rough import SPACING, pieces_of
from kimi_ref.parity.diagnosis.structure import listed, only_in, wrong_gains
from kimi_ref.parity.dumps.training import GRAD, NO_GRAD
from kimi_ref.parity.gradients.backward import Gradients, starting_tap
from kimi_ref.parity.gradients.sketches import Views, pool_size
from kimi_ref.parity.gradients.spans import Span
from kimi_ref.parity.judge.noise import tail_for
from kimi_ref.parity.judge.rounding import MULTIPLE
from kimi_ref.parity.judge.stage import HUGE, Components, Stage
from kimi_ref.parity.judge.value_tests import POOLED_ROWS, row_shares, run_tests
from kimi_ref.parity.report.results import Measure, Status, TapResult
from kimi_ref.text.kda import KDA
from kimi_ref.text.mla import MLA

# A gradient's rows differ in size by any factor, and many are zero. One that is smaller than this
# share of the usual is measured against that.
SMALL_ROW = 0.25
DRAWS = 8  # of what storing a parameter's gradient costs: one says little about a short row
_PARTS = ("head", "expert", "request", "item")
_BY_HEAD = ("q_", "k_", "v_", "kv_b_", "f_b_", "g_proj", "g_b_", "b_proj", "A_log", "dt_bias")


def _grouping(kind: str, owner: Tensor) -> Components:
    name = "the whole gradient".format if kind == "whole tap" else f"{kind} {{}}".format
    return Components(kind, name, int(owner.max()) + 1, slice(None), owner)


@dataclass
class GradientCase:
    """A tap's gradient or a parameter's."""

    span: Span
    name: str  # of the tap or the parameter

    def __post_init__(self) -> None:
        self.step, self.tap = self.span.step, self.span.step.dump.graph.taps.get(self.name)
        self.members = [] if self.tap else self.step.members(self.name)
        states = [self.step.tap_state(self.tap)] if self.tap else map(self.step.state, self.members)
        self.states = list(states)
        self.dtype = self.span.honest.dtypes[self.step.dump.graph.units[self.span.units[0]].half]

    @property
    def spelling(self) -> str:
        own = self.step.dump.source.spelling(self.name) + GRAD if self.tap else None
        return own or self.step.spelling(self.name)

    @cached_property
    def theirs(self) -> Views:
        return (
            (self.step.beside(self.tap, GRAD).double(),)
            if self.tap
            else self.step.sketch(self.name)
        )

    @cached_property
    def golden(self) -> Views:
        return self.span.golden.views(self.name)

    def _held(self, rows: int) -> Tensor:
        if self.tap:
            return self.step.dump.frame(self.tap).held
        each = torch.tensor([state in (GRAD, NO_GRAD) for state in self.states])
        return each.repeat_interleave(rows // len(each)).to(self.golden[0].device)

    def _heads(self, view: int) -> int:
        """How many heads lie side by side along a view, if any do."""
        path, _, rest = self.name.partition(".self_attn.")
        in_model = rest and self.name in self.step.weights  # and not an adapter's
        owner = self.step.dump.model.get_submodule(f"{path}.self_attn") if in_model else None
        by_head = rest == "o_proj.weight" if view else rest.startswith(_BY_HEAD)
        return (
            owner.config.heads * (by_head and "q_a_" not in rest)
            if isinstance(owner, KDA | MLA)
            else 0
        )

    def _components(self, view: int) -> Iterator[Components]:
        (rows, width), device = self.golden[view].shape, self.golden[view].device
        if self.tap:
            yield from components_of(self.step.dump, self.tap, width, None)
            return
        numbers, heads = torch.arange(rows, device=device)[:, None], self._heads(view)
        yield _grouping("whole tap", 0 * numbers)
        if len(self.members) > 1:
            yield _grouping("expert", numbers // (rows // len(self.members)))
        elif heads > 1 and rows == 1:
            yield _grouping("head", torch.arange(heads, device=device)[None])
        elif heads > 1 and rows % heads == 0:
            yield _grouping("head", numbers // (rows // heads))

    def _roundings(self, rough: int) -> int:
        """Of a parameter's gradient as it is added up and stored, which a sketch leaves out."""
        if self.tap or not rough:
            return 1
        tokens = max(len(frame.real) for frame in self.step.dump.frames.values())
        return pieces_of(tokens, self.dtype) + self.step.micro_batches

    def _lost(self, view: int, rough: int) -> Tensor | int:
        """On a CPU, a row of the embedding takes its tokens one by one in the weight's own type,
        and loses much of the later ones. This is about how many roundings of the row that costs."""
        if not (rough and self.name.endswith("embed_tokens.weight")):
            return 0
        ids = self.step.dump.case.inputs["input_ids"].flatten()
        pools = ids // pool_size(self.step.shapes[self.name][0])
        repeats = torch.bincount(pools, minlength=len(self.golden[0])).to(self.golden[0])[:, None]
        return (repeats.max() if view else repeats) / 8

    def _stage(self, view: int, twins: Sequence[Tensor], rough: int) -> Stage:
        golden, held = self.golden[view], self._held(len(self.golden[view]))
        norms, eps = golden.norm(dim=1, keepdim=True), torch.finfo(self.dtype).eps
        noise = max(
            float((twin - golden)[held].norm(dim=1).nan_to_num(0, 0).median()) for twin in twins
        )
        nonzero = held & (norms[:, 0] > 0)
        usual = float(norms[nonzero].median()) if nonzero.any() else 0.0
        # A fast decay leaves most rows so far below the largest that only round-off is in them.
        largest = float((norms[:, 0] * held).nan_to_num(0, 0).max())
        floor = max(SMALL_ROW * usual, noise, torch.finfo(wide(self.dtype)).eps * largest, 1e-150)
        size = (
            (golden.square() + norms.square() / golden.shape[1]).sqrt()
            * (self.tap is None)
            / 2**0.5
        )
        size = size + floor / golden.shape[1] ** 0.5
        lost, generator = eps * self._lost(view, rough), torch.Generator().manual_seed(rough)
        size *= eps * SPACING * (self._roundings(rough) / 12) ** 0.5 + lost

        def stored(twin: Tensor) -> Tensor:
            draws = torch.randn(golden.numel() + 1, generator=generator).to(golden)
            return twin * (1 + lost * draws[-1]) + size * draws[:-1].view_as(golden)

        stage = Stage.of(
            self.theirs[view],
            golden,
            list(map(stored, twins)),
            real=held,
            held=held,
            dtype=self.dtype,
            tail=tail_for(3 * sum(golden.shape) * len(self.step.entries)),
            components=list(self._components(view)),
            floor=floor,
        )
        return replace(stage, pooled=nonzero)

    def stages(self, rough: int) -> list[Stage]:
        views = [twin.views(self.name) for twin in self.span.twins(rough)]
        each = zip(*views * (1 if self.tap or rough else DRAWS), strict=True)
        return [self._stage(view, twins, rough) for view, twins in enumerate(each)]


def _flat(views: Views) -> Tensor:
    return torch.cat([view.flatten() for view in views])


def _worst_of_each(views: Iterable[list[Measure]]) -> tuple[Measure, ...]:
    measures = sorted((x for view in views for x in view), key=lambda x: x.share)
    return tuple({measure.test: measure for measure in measures}.values())


@dataclass(frozen=True)
class GradientVerdict:
    subject: GradientCase
    result: TapResult
    stages: Sequence[Stage] = ()
    missing: bool = False  # it should have arrived, and did not

    @property
    def size(self) -> float:
        worst = max((float(x.row_errors.max()) for x in self.stages), default=1.0)
        return worst if worst < HUGE else torch.inf

    def fits(self, run: Gradients) -> bool:
        """Whether the dump would pass, if this run were the golden one."""
        views = run.views(self.subject.name)
        if self.missing:
            return not any(view.any() for view in views)
        stages = [stage.against(view) for stage, view in zip(self.stages, views, strict=False)]
        left = max(measure.share for measure in _worst_of_each(map(run_tests, stages)))
        if self.result.status != "fail":
            return left <= 1
        # The twins' round-off lies where the right gradient does. A wrong one may lie elsewhere.
        theirs, wrong, right = (_flat(x) for x in (self.subject.theirs, views, self.subject.golden))
        rest, usual = (theirs - wrong).norm(), self.result.typical_budget or self.result.budget
        close = rest <= 2 * usual * wrong.norm() and rest < (theirs - right).norm() / 8
        return bool(close) or left <= min(1.5, self.result.budget_used / 2)

    def pattern(self) -> Iterator[str]:
        subject = self.subject
        if self.missing:
            what = (
                "something that is trained comes before it" if subject.tap else "it is not frozen"
            )
            yield f"no gradient arrived, though {what}"
            return
        if not all(view.isfinite().all() for view in subject.theirs):
            yield "holds NaN or infinity"
            return
        shares = [row_shares(stage) for stage in self.stages]
        # The view in which the fewest rows are wrong says most.
        view = min(range(len(shares)), key=lambda n: float((shares[n] > 1).double().mean()) or 2)
        stage, wrong = self.stages[view], shares[view] > 1
        yield from (gains := list(wrong_gains(stage)))
        rows = wrong.nonzero()[:, 0]
        if not 0 < len(rows) < 0.9 * int(stage.pooled.sum()):
            return
        for parts in (x for x in stage.components if x.kind in _PARTS and not gains):
            if len(numbers := parts.owner[rows].unique().tolist()) < parts.count:
                yield only_in(parts, numbers)
        frame = subject.tap and subject.step.dump.frame(subject.tap)
        if frame and frame.token is not None:
            yield f"wrong in tokens {listed((frame.token[rows] % frame.leading[-1]).unique())}"
        elif frame or (len(subject.members) == 1 and len(shares) > 1):
            size = 1 if frame else pool_size(subject.step.shapes[subject.name][view])
            places = (rows[:, None] * size + torch.arange(size).to(rows)).flatten()
            yield f"wrong in {('rows', 'columns')[view]} {listed(places)}"


def _repeats_itself(subject: GradientCase) -> bool:
    """Equal tokens round alike, so a text of a few ids gives each twin only a few samples."""
    ids = subject.step.dump.case.inputs.get("input_ids")
    return ids is not None and len(ids.unique()) < min(POOLED_ROWS, ids.numel() / POOLED_ROWS)


def _may_be_chance(subject: GradientCase, stages: Sequence[Stage], share: float) -> bool:
    """A narrow excess proves nothing where the twins only estimate the round-off of blocks, or if
    it lies in lone rows, which the steps inside a branch can magnify far more than in any twin."""
    if share > NARROW:
        return False
    if _repeats_itself(subject):
        return True
    is_start = subject.tap and subject.tap == starting_tap(subject.step, subject.span.units)
    if subject.span.carries_blocks and (is_start or "embed_tokens" in subject.name):
        return True
    wrong = [row_shares(stage) > 1 for stage in stages]
    if not 0 < sum(int(x.sum()) for x in wrong) <= LONE_ROWS or len(wrong[0]) < POOLED_ROWS:
        return False
    pairs = zip(stages, wrong, strict=True)
    rest = (replace(stage, rows=stage.rows & ~x, pooled=stage.pooled & ~x) for stage, x in pairs)
    return all(measure.share <= 1 for stage in rest for measure in run_tests(stage))


def _only_outliers(subject: GradientCase, median: Measure | None) -> bool:
    """Behind a saturated softmax, or on repeated tokens, one value that is rounded as in no twin
    can move many rows by any amount. Only the median row is proof against that."""
    if not median or median.share > 1:
        return False
    return median.budget > MULTIPLE * VAGUE_BRANCH or _repeats_itself(subject)


def judge_gradient(subject: GradientCase) -> GradientVerdict | None:
    """None where there is rightly no gradient."""
    named = {"name": subject.spelling, "tap": subject.name + GRAD}
    held = [subject._held(len(view)) for view in subject.golden]
    golden = [view[rows] for view, rows in zip(subject.golden, held, strict=True)]
    finite = all(view.isfinite().all() for view in subject.theirs)
    if finite and not all(view.isfinite().all() for view in golden):
        return GradientVerdict(subject, TapResult(**named, status="given"))  # type: ignore[arg-type]
    if not any(view.any() for view in subject.theirs):
        # Where a softmax has one key, say, float64 leaves a residue and 16 bits leave none.
        twin = subject.span.plain_twin.views(subject.name)
        if not any(x.any() for x in golden) or not any(x.any() for x in twin):
            return None
    for rough, hopeless in HOPELESS.items():
        stages = subject.stages(rough)
        tests = _worst_of_each(each := list(map(run_tests, stages)))
        share = max(measure.share for measure in tests)
        if share <= 1 or share > max(hopeless, NARROW * (rough < max(HOPELESS))) or not finite:
            break
    by_test, stage = {measure.test: measure for measure in tests}, stages[0]
    row, median = by_test["row"], by_test.get("median row")
    room = min(x.usual_budget for view in each for x in view if x.test in ("row", "whole tap gain"))
    vanishes = float(stage.noise.golden.abs().max()) < 1e-6  # as where a softmax has one key
    missing = GRAD not in subject.states and not vanishes
    status: Status = "inconclusive" if room > VAGUE_BRANCH and not vanishes else "pass"
    if missing or (share > 1 and not finite):
        status = "fail"
    elif share > 1:
        unsure = _only_outliers(subject, median) or _may_be_chance(subject, stages, share)
        status = "inconclusive" if unsure else "fail"
    result = TapResult(
        **named,  # type: ignore[arg-type]
        status=status,
        error=row.error if row.error < HUGE else torch.inf,
        budget=row.budget,
        typical_error=median.error if median else None,
        typical_budget=median.budget if median else None,
        rows=int(stage.rows.sum()),
        rows_over=int((row_shares(stage) > 1).sum()),
        tests=tests,
    )
    return None if vanishes and share <= 1 else GradientVerdict(subject, result, stages, missing)
