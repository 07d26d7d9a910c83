"""Names a failure of the outputs: the known mistake whose own outputs lie nearest the dump's.

Every try is a run of the whole model. So all are first made in float32, on a few of the wrong
tokens with only what those depend on, and just the nearest on every token.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.parity.arithmetic.twins import GOLDEN, Arithmetic
from kimi_ref.parity.diagnosis.suspects import NAMES, Suspect, suspects_in
from kimi_ref.parity.dumps.traffic import NO_ROW
from kimi_ref.parity.judge.distribution import TokenStage, token_tests
from kimi_ref.parity.mistakes import MISTAKES
from kimi_ref.parity.outputs.scores import Outputs
from kimi_ref.parity.report.results import Explanation
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.graph import Graph
from kimi_ref.progress import progress

SCREENED = 32  # wrong tokens
FINALISTS = 4
NEARER = 0.75  # a mistake must bring the median wrong token at least this much closer
MOSTLY = 0.2  # or, if more than round-off is then left, this much: a port may make two mistakes
MORE = " A smaller fault remains besides."
RIVAL = 1.05  # a second name fits within this factor of the best
LONE_RUNS = 48  # in all, for trying the likeliest mistakes in one layer or block at a time


class _Fit(NamedTuple):
    misfit: float  # the median error that is left in the wrong tokens
    alignment: float  # the cosine between the error and what the mistake changes
    suspect: Suspect
    value: float | None


def _excerpt(outputs: Outputs, wrong: Tensor) -> Outputs:
    """The first columns that hold enough of the wrong tokens, with their ancestors."""
    dump, rows = outputs.dump, outputs.dump.case.rows
    assert rows
    columns = (outputs.tokens[wrong] % len(rows.previous)).tolist()
    # The very first tokens are alike under most mistakes.
    columns.sort(key=lambda column: (rows.depths[column] < 8, rows.requests[column], column))
    kept = {NO_ROW}
    for column in columns[:SCREENED]:
        while column not in kept:
            kept.add(column)
            column = rows.previous[column]
    # A mistake may look at the next token, or at the sequence before.
    kept |= {x for x, before in enumerate(rows.previous) if before in kept and before == x - 1}
    if rows.has("packing"):
        kept |= set(range(rows.passes[rows.pass_of[max(kept)]].stop if rows.served else max(kept)))
    columns = sorted(kept - {NO_ROW})
    graph = dump.graph.anchoring(lambda tap: not tap.of_indexer)  # those name keys by column
    some = outputs.tokens.new_tensor(columns)
    return type(outputs)(
        dump.subset(some, rows.only(columns), dump.value, graph=graph), outputs.tap
    )


class _Trials:
    def __init__(self, outputs: Outputs, exact: Arithmetic, wrong: Tensor) -> None:
        """`wrong` are places among the whole dump's tokens."""
        self.outputs, self.exact = outputs, exact
        self.wrong = torch.isin(outputs.dump.frames["tokens"].origin[outputs.tokens], wrong)
        self.start = outputs.residual(outputs.golden)[self.wrong]
        self.cap = 2 * self.start.norm(dim=1).median()

    def _capped(self, residual: Tensor) -> Tensor:
        """So that the few tokens that took other experts do not decide."""
        return residual * (self.cap / residual.norm(dim=1, keepdim=True)).clamp(max=1)

    def values(self, suspect: Suspect, value: float | None, arithmetic: Arithmetic) -> Tensor:
        mistaken = replace(arithmetic, mistake=suspect.making(value))
        run = self.outputs.run(
            mistaken, skip_tower=suspect.units[0] >= self.outputs.dump.graph.embedding
        )
        return self.outputs.values(run, mistaken)

    def fit(self, suspect: Suspect) -> _Fit:
        found: dict[float | None, Tensor] = {}

        def residual(value: float | None) -> Tensor:
            if value not in found:
                values = self.values(suspect, value, self.exact)
                found[value] = self._capped(self.outputs.residual(values)[self.wrong])
            return found[value]

        start = self._capped(self.start)
        value = suspect.fitted(residual, start)
        left = residual(value)
        alignment = float(torch.cosine_similarity(start.flatten(), (start - left).flatten(), 0))
        return _Fit(
            float(left.norm(dim=1).median()), alignment, suspect._replace(guess=value), value
        )


def _in_single_units(fits: list[_Fit], graph: Graph) -> Iterator[Suspect]:
    for fit in sorted(fits, key=lambda fit: -fit.alignment):
        yield from fit.suspect.in_each_unit(graph)


def explain_outputs(
    outputs: Outputs, honest: Arithmetic, stage: TokenStage, wrong: Tensor
) -> tuple[Explanation, ...]:
    dump, wrong = outputs.dump, wrong.to(outputs.tokens)
    narrow = honest.dtypes["text"].itemsize == 2
    exact = Arithmetic(dict.fromkeys(GOLDEN.dtypes, torch.float32)) if narrow else GOLDEN
    whole = _Trials(outputs, exact, outputs.tokens[wrong])
    # A failing group may begin with tokens that come before the mistake, as in a first chunk.
    times = (stage.errors / stage.twins[0].median().clamp(min=stage.floor))[wrong.cpu()]
    clearly = wrong[
        (times >= times.quantile(0.75).div(2).clamp(max=times.median())).to(wrong.device)
    ]
    excerpt = _excerpt(outputs, clearly)
    screen = _Trials(excerpt, exact, outputs.tokens[clearly])
    if narrow:  # once, and not for every run
        excerpt.dump = replace(excerpt.dump, model=copy_of(dump.model, torch.float32))
    before = float(whole.start.norm(dim=1).median())

    def explains(fit: _Fit) -> bool:
        """Whether the dump passes, if the mistaken model is taken for the golden one."""
        values = whole.values(fit.suspect, fit.value, exact)
        errors = outputs.residual(values).norm(dim=1).cpu()
        if all(
            x.share <= 1 for x, _ in token_tests(replace(stage, errors=errors, reach=torch.inf))
        ):
            return True
        # The mistake changes what round-off costs, as a sharper softmax does.
        twin = outputs.residual(values, whole.values(fit.suspect, fit.value, honest)).norm(dim=1)
        twins = stage.twins * (twin.median() / stage.twins[0].median()).cpu()
        own = replace(stage, errors=errors, twins=twins.maximum(twin.cpu()), reach=torch.inf)
        return all(measure.share <= 1 for measure, _ in token_tests(own))

    def named(fits: list[_Fit]) -> list[Explanation]:
        limit = NEARER * float(screen.start.norm(dim=1).median())
        near = sorted((x for x in fits if x.misfit < limit), key=lambda x: x.misfit)[:FINALISTS]
        final = [whole.fit(x.suspect) for x in near if x.misfit < 1.5 * near[0].misfit]
        final = sorted((x for x in final if x.misfit < NEARER * before), key=lambda x: x.misfit)
        if not final or not ((wholly := explains(final[0])) or final[0].misfit < MOSTLY * before):
            return []
        close = [
            x
            for x in final
            if x.misfit <= RIVAL * final[0].misfit and x.suspect.is_plausible(x.value)
        ]
        close.sort(key=lambda fit: fit.value is not None)
        found = [fit.suspect.explanation(fit.value) for fit in close[:NAMES]]
        return found if wholly else [replace(x, fix=x.fix + MORE) for x in found]

    suspects = suspects_in(
        dump, range(outputs.first, outputs.head + 1), MISTAKES.values(), outputs.tap
    )
    fits = [screen.fit(suspect) for suspect in progress(list(suspects), "screening")]
    if not (found := named(fits)):
        alone = [
            x for _, x in zip(range(LONE_RUNS), _in_single_units(fits, dump.graph), strict=False)
        ]
        found = named([screen.fit(suspect) for suspect in progress(alone, "trying single layers")])
    return tuple(found)
