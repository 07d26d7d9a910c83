"""Names a failure of the gradients: the span is run again under each known backward mistake."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kimi_ref.parity.arithmetic.twins import GOLDEN, Arithmetic
from kimi_ref.parity.diagnosis.failures import FailingTap
from kimi_ref.parity.diagnosis.suspects import NAMES, Suspect
from kimi_ref.parity.gradients.loss import Objective
from kimi_ref.parity.gradients.spans import Span
from kimi_ref.parity.gradients.verdicts import GradientVerdict
from kimi_ref.parity.mistakes import BACKWARD_MISTAKES
from kimi_ref.parity.report.results import Explanation, Failure
from kimi_ref.progress import progress

SEARCHES = 4  # spans in which every mistake is tried; in the others, only those already found


class _Candidate(NamedTuple):
    explanation: Explanation
    arithmetic: Arithmetic
    objective: Objective | None
    far: bool = False


def _candidates(span: Span) -> Iterator[_Candidate]:
    model, graph = span.step.dump.model, span.step.dump.graph
    if span.objective and not span.later:
        yield from (_Candidate(why, GOLDEN, other) for why, other in span.objective.mistaken())
    for mistake in BACKWARD_MISTAKES.values():
        # A tap that the span starts from or ends in may answer for the units after it.
        last = span.units.stop if span.is_anchored and mistake.causal else len(graph.units)
        found = [
            (site, unit)
            for unit in range(span.units.start, last)
            for path in graph.units[unit].paths
            for site in mistake.sites(model.get_submodule(path), path, model.config)
        ]
        if found:
            suspect, constant = Suspect(mistake, *zip(*found, strict=True)), mistake.constant
            for value in constant.wrong_values(found[0][0]) if constant else [None]:
                arithmetic = replace(GOLDEN, mistake=suspect.making(value))
                why = suspect.explanation(value)
                yield _Candidate(why, arithmetic, span.objective, not mistake.causal)


class Namer:
    def __init__(self, search: bool) -> None:
        self.searches, self.known = SEARCHES * search, set[Explanation]()

    def _explained(
        self, span: Span, judged: Sequence[GradientVerdict], candidates: Sequence[_Candidate]
    ) -> dict[str, tuple[Explanation, ...]]:
        """A mistake must account for some failures, and break nothing that passes."""
        wrong = [x for x in judged if x.result.status == "fail"]
        right = [x for x in judged if x.result.status == "pass"]
        matches: list[tuple[list[str], Explanation]] = []
        for why, *how in progress(candidates, "diagnosing"):
            run = span.mistaken(*how)  # type: ignore[arg-type]
            names = [x.subject.name for x in wrong if x.fits(run)]
            if names and all(x.fits(run) for x in right):
                matches.append((names, why))
        found: dict[str, tuple[Explanation, ...]] = {}
        for name in (x.subject.name for x in wrong):
            own = [(len(names), why) for names, why in matches if name in names]
            best = {why.name: why for count, why in own if count == max(n for n, _ in own)}
            found |= {name: tuple(best.values())[:NAMES]} if best else {}
        return found

    def failures(self, span: Span, judged: Sequence[GradientVerdict]) -> Iterator[FailingTap]:
        if not (wrong := [x for x in judged if x.result.status == "fail"]):
            return
        candidates = list(_candidates(span)) if self.searches or self.known else []
        named = self._explained(
            span, judged, [x for x in candidates if x.explanation in self.known]
        )
        if len(named) < len(wrong) and self.searches:
            self.searches -= 1
            named = self._explained(span, judged, candidates)
            self.known |= {why for names in named.values() for why in names}
        for x in wrong:
            failure = Failure(
                name=x.result.name,
                size=x.size,
                explanations=named.get(x.subject.name, ()),
                pattern=tuple(x.pattern()),
            )
            # Whatever is wrong within one branch is taken for one failure.
            place = re.sub(r".*?\.\d+(\.\w+)?.*", r"\1", x.subject.name)
            yield FailingTap(failure, place.replace(".input_layernorm", ".self_attn"))
