"""An anchored backward pass over one span: at each tap, keep our gradient, and go on with theirs.

An anchored tap becomes a leaf of the graph. So one call of autograd, which starts from all the
dump's gradients at once, gives each stage's own result.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.model import Kimi
from kimi_ref.parity.anchoring.replay import Overrides, Replay, Replayer, state_before
from kimi_ref.parity.arithmetic.rough import pieces_of
from kimi_ref.parity.arithmetic.twins import Arithmetic
from kimi_ref.parity.dumps.training import GRAD
from kimi_ref.parity.gradients.loss import Objective
from kimi_ref.parity.gradients.sketches import Views, sketch, sketch_of_products, stacked, zeros
from kimi_ref.parity.gradients.step import NEVER_REACHED, Step
from kimi_ref.parity.run.edits import Call, change_output, find, intercept
from kimi_ref.parity.run.taps import Tap
from kimi_ref.parity.run.units import State
from kimi_ref.text.mla import MLA
from kimi_ref.text.moe import Experts, Router
from kimi_ref.weights.loading.on_demand import OnDemand
from kimi_ref.weights.names import EXPERT_NAMES, expert_name


@dataclass
class Gradients:
    """What one run found. A gradient that it lacks is zero."""

    step: Step
    run: Replay
    before: State = field(default_factory=State)  # the gradient of the state that it started from
    sketches: dict[str, Views] = field(default_factory=dict)  # of taps, and of checkpoints' weights
    factors: dict[str, Tensor] = field(default_factory=dict)  # an adapter's, whole
    needed: set[str] = field(default_factory=set)  # taps that something trained comes before
    loss: float = 0.0  # unscaled, if the span ends in the head
    balance: float = 0.0  # the routers' declared losses
    scale: float = 1.0

    def views(self, name: str) -> Views:
        step, device = self.step, self.step.dump.model.device
        if tap := step.dump.graph.taps.get(name):
            return self.sketches.get(name) or (torch.zeros_like(step.dump.value(tap)).double(),)
        if name in self.factors:
            return sketch(self.factors[name])
        members, shape = step.members(name), step.shapes[name]
        nothing = zeros(shape if members == [name] else shape[1:], len(members), device)
        return stacked([self.sketches.get(member, nothing) for member in members])


def parameters_in(step: Step, unit: int) -> list[str]:
    paths = tuple(f"{path}." for path in step.dump.graph.units[unit].paths)
    return [name for name in step.weights if name.startswith(paths)]


class _Telling:
    """A stack of experts' matrices, which says whose it has just handed out."""

    def __init__(self, stack: Any, name: str, latest: list[str]) -> None:
        self.stack, self.name, self.latest = stack, name, latest

    def __len__(self) -> int:
        return len(self.stack)

    def __getitem__(self, expert: int) -> Tensor:
        self.latest[:] = [expert_name(self.name, expert)]
        return self.stack[expert]


class _Run(Replayer):
    def __init__(self, step: Step, arithmetic: Arithmetic, overrides: Overrides) -> None:
        super().__init__(step.dump, arithmetic, overrides, None, Replay(State()))
        self.step, self.found = step, Gradients(step, self.result)
        self.roots: list[tuple[Tensor, Tensor]] = []  # our value, and the gradient to start from
        self.leaves: dict[str, Tensor] = {}  # by tap
        self.parameters: dict[str, Tensor] = {}  # the small ones, which autograd sees whole
        self.scores: dict[str, Tensor] = {}  # by the tap of what each router chose

    def _anchor(self, tap: Tap, value: Tensor) -> Tensor:
        anchored, state = super()._anchor(tap, value.detach()), self.step.tap_state(tap)
        if not state:
            return anchored + (value - value.detach()) if value.requires_grad else anchored
        if value.requires_grad:  # zeros, if none arrived: one cut must not fail all before it
            theirs = self.step.beside(tap, GRAD).to(value.dtype).nan_to_num(0, 0, 0)
            self.roots.append((value, self._as_the_backend_had_it(theirs).view_as(value)))
        elif state != GRAD:
            return anchored
        self.leaves[tap.name] = anchored.clone().requires_grad_()
        return self.leaves[tap.name].clone()

    def _add(self, name: str, experts: int, x: Tensor, g: Tensor | None) -> None:
        """A weight's gradient grows by g^T x."""
        if g is None:
            return
        g, x, found = g.reshape(-1, g.shape[-1]), x.reshape(-1, x.shape[-1]), self.found
        if self.rough:  # the sum over tokens rounds on its way
            g = self.rough.reround(g, pieces_of(len(g), g.dtype))
        if self.step.is_judged(name):
            views, earlier = sketch_of_products(g, x, experts), found.sketches.get(name)
            found.sketches[name] = tuple(map(torch.add, views, earlier)) if earlier else views
        self._add_to_adapter(name, x, g)

    def _add_to_adapter(self, name: str, x: Tensor, g: Tensor) -> None:
        for update in self.step.adapter.updates.get(name, ()) if self.step.adapter else ():
            (pair, expert, rows), x, g = update, x.double(), g.double()
            left, right = (factor.to(g) for factor in update.factors())
            wholes = zip(pair.names, (pair.a, pair.b), strict=True)
            for own, factor in (item for item in wholes if item[0] not in self.found.factors):
                self.found.factors[own] = g.new_zeros(factor.shape)
            a, b = map(self.found.factors.__getitem__, pair.names)
            of_left, of_right = pair.factors(a, b, expert)
            of_left[rows[rows >= 0]] += (pair.scale * g.T @ (x @ right.T))[rows >= 0]
            of_right += (g @ left).T @ x

    def _watch(self, name: Callable[[], str], experts: int, call: Call) -> Tensor:
        out, own = call(), name()
        if torch.is_grad_enabled() and self.step.trains(own):
            out = out.view_as(out) if out.requires_grad else out.detach().requires_grad_().clone()
            out.register_hook(partial(self._add, own, experts, call.first.detach()))
        return out

    def _watch_embedding(self, name: str, count: int, call: Call) -> Tensor:
        """Its gradient is one_hot^T g."""
        out, ids = call(), call.first

        def add(g: Tensor) -> None:
            self._add(name, 1, g, F.one_hot(ids, count).to(g))

        if self.step.trains(name):
            (out := out.detach().requires_grad_().clone()).register_hook(add)
        return out

    def _watch_experts(self, experts: Experts, path: str) -> None:
        latest: list[str] = []

        def telling(call: Call) -> Tensor:
            stacks = {name.removesuffix("_proj"): f"{path}.{name}" for name in EXPERT_NAMES}
            return call(
                **{x: _Telling(getattr(call, x), name, latest) for x, name in stacks.items()}
            )

        intercept(experts.dispatch, telling, innermost=True)
        count = self.step.shapes[f"{path}.up_proj"][0]
        intercept(experts.linear, partial(self._watch, lambda: latest[0], count), innermost=True)

    def _keep_scores(self, name: str, scores: Tensor) -> Tensor:
        return self.scores.setdefault(name, scores)

    def _prepare(self, model: Kimi, index: int) -> None:
        for name in parameters_in(self.step, index):
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            if leaf in module._parameters:
                module.get_parameter(leaf).requires_grad_(False)
            if isinstance(module, Experts):
                if leaf == "up_proj":  # once for the three
                    self._watch_experts(module, path)
            elif isinstance(module, nn.Embedding):
                edit = partial(self._watch_embedding, name, module.num_embeddings)
                intercept(module, edit, innermost=True)
            elif isinstance(module, nn.Linear) and leaf == "weight" and module.out_features > 1:
                intercept(module, partial(self._watch, name.format, 1), innermost=True)
            elif self.step.trains(name) and not NEVER_REACHED.search(name):
                held = module.hold(leaf) if isinstance(module, OnDemand) else getattr(module, leaf)
                self.parameters[name] = held.requires_grad_()
            if isinstance(module, Router) and leaf == "weight":
                change_output(module.score, partial(self._keep_scores, f"{path}.topk_idx"))
        for path in self.dump.graph.units[index].paths:
            for mla in find(model.get_submodule(path), MLA):  # so that kv_b_proj is called
                mla.config = replace(mla.config, absorbed=False)

    def start_losses(self, objective: Objective, logits: Tensor | None, scale: float) -> None:
        found = self.found
        if logits is not None:
            loss = objective.of_logits(logits, narrow=(self.arithmetic.rough or 0) % 2 == 1)
            found.loss = float(loss.detach())
            self.roots.append(
                (loss, torch.full_like(loss, scale := objective.scale_of(found.loss)))
            )
        for name, scores in self.scores.items():
            loss = objective.of_router(scores, self.result.choices[name].used)
            found.balance += float(loss.detach())
            self.roots.append((loss, torch.full_like(loss, scale)))
        found.scale = scale

    def collect(self, start: State) -> None:
        found = self.found
        for name, leaf in self.leaves.items():
            found.needed.add(name)
            if leaf.grad is not None:
                rows = len(self.dump.frame(self.dump.graph.taps[name]).held)
                found.sketches[name] = (leaf.grad.reshape(rows, -1).double(),)
        for name, gradient in ((n, x.grad) for n, x in self.parameters.items()):
            if gradient is not None:
                found.sketches[name] = sketch(gradient)
                if self.step.adapter and name in self.step.adapter.updates:
                    self._add_to_adapter(name, gradient, torch.eye(len(gradient)).to(gradient))
        found.before = start.map(lambda x: torch.zeros_like(x) if x.grad is None else x.grad)
        self.result.values, self.result.state = {}, State()


def _is_reached(step: Step, unit: int) -> bool:
    """Whether the backward pass has any reason to go on past the start of a unit."""
    graph = step.dump.graph
    for earlier in filter(graph.runs, reversed(range(unit))):
        names = (x for x in parameters_in(step, earlier) if not NEVER_REACHED.search(x))
        arrived = any(step.tap_state(tap) == GRAD for tap in graph.held_in[earlier])
        if arrived or any(step.trains(x) for name in names for x in step.members(name)):
            return True
    return False


def starting_tap(step: Step, span: range) -> Tap | None:
    """The output that a span starts from, if the dump says what its gradient is."""
    names = step.dump.graph.start(span.start)
    tap = step.dump.graph.taps.get(names[0]) if names else None
    return tap if tap and step.tap_state(tap) else None


def run_backward(
    step: Step,
    arithmetic: Arithmetic,
    span: range,
    later: Gradients | None,
    objective: Objective | None,
    overrides: Overrides,
) -> Gradients:
    """`later` is the same run's next span. Without it or a loss, NaN stands for its gradient."""
    graph, run = step.dump.graph, _Run(step, arithmetic, overrides)
    start, reached = state_before(step.dump, span.start) or State(), _is_reached(step, span.start)
    with torch.enable_grad():
        run.result.state = start = start.map(lambda x: x.clone().requires_grad_(reached))
        for index in span:
            run.result.state = run.unit(index, take_apart=False)
        x, blocks, _ = run.result.state
        in_head = graph.units[span[-1]].kind == "head"
        if objective:
            run.start_losses(objective, x if in_head else None, later.scale if later else 1.0)
        if not (objective and in_head):
            given = (later.before.x, *later.before.blocks) if later else ()
            for value, gradient in zip_longest((x, *blocks), given[: 1 + len(blocks)]):
                assert value is not None
                unknown = torch.full_like(value, torch.nan)
                run.roots.append((value, unknown if gradient is None else gradient))
        roots = [
            (value, g.to(value).view_as(value)) for value, g in run.roots if value.requires_grad
        ]
        torch.autograd.backward([value for value, _ in roots], [g for _, g in roots])
    run.collect(start)
    if reached and (tap := starting_tap(step, span)) and (first := run.found.before.x) is not None:
        run.found.needed.add(tap.name)
        run.found.sketches[tap.name] = (first.reshape(len(step.dump.frame(tap).held), -1),)
    run.roots, run.leaves, run.parameters, run.scores = [], {}, {}, {}
    return run.found
