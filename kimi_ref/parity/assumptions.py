"""What to say where it is in doubt how a backend meant to compute.

A pass must hold under the strictest reading, and a failure under the most lenient one that the
dump or the checkpoint suggests. What lies between is inconclusive, and only the user can settle it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.anchoring.precision import declaring, recorded_declarations
from kimi_ref.parity.arithmetic.twins import Arithmetic
from kimi_ref.parity.judging import Manner, judge_dump
from kimi_ref.parity.outputs.scores import Outputs
from kimi_ref.parity.report import Report
from kimi_ref.progress import note

UNKNOWN_PRECISION = (
    "wrong for float32, but the taps do not show the precision: give it with --precision"
)


def failing(report: Report) -> set[str]:
    return {tap.tap for tap in report.taps if tap.status == "fail"}


def between(strict: Report, lenient: Report, doubt: str) -> Report:
    """The lenient report, with no pass for a tap that the strict one fails."""
    wrong = failing(strict)
    taps = tuple(
        replace(tap, status="inconclusive") if tap.tap in wrong and tap.status != "fail" else tap
        for tap in lenient.taps
    )
    return replace(lenient, taps=taps, doubt=doubt, pattern=lenient.pattern or (doubt,))


def _shows_its_rounding(without: Report, declared: Report) -> bool:
    """Whether most taps whose budgets a declaration widens have errors to match."""
    pairs = zip(without.taps, declared.taps, strict=True)
    widened = [tap for before, tap in pairs if tap.budget > 1.5 * before.budget]
    return 0 < 0.75 * len(widened) <= sum(tap.error > 0.2 * tap.budget for tap in widened)


@dataclass(frozen=True)
class Judge:
    dump: AlignedDump
    outputs: Sequence[Outputs]
    dtypes: Mapping[str, torch.dtype | None]  # by half of the model; None where it does not show
    manner: Manner

    def _assuming(self, unknown: torch.dtype, declared: Iterable[str], diagnose: bool) -> Report:
        assumed = Arithmetic({half: dtype or unknown for half, dtype in self.dtypes.items()})
        honest = declaring(self.dump, assumed, declared)
        return judge_dump(self.dump, self.outputs, honest, diagnose, self.manner)

    def _declaring(self, declared: tuple[str, ...], diagnose: bool) -> Report:
        known = all(self.dtypes.values())
        strict = self._assuming(torch.float32, declared, diagnose and known)
        if known or strict.verdict != "fail":
            return strict
        lenient = self._assuming(torch.bfloat16, declared, diagnose)
        if lenient.verdict == "fail":
            return lenient
        report, dump = between(strict, lenient, UNKNOWN_PRECISION), self.dump
        taps = (
            replace(
                tap,
                taps_to_add=(dump.graph.units[dump.graph.table[tap.tap].unit].output or "logits",),
            )
            if before.status == "fail"
            else tap
            for before, tap in zip(strict.taps, report.taps, strict=True)
        )
        return replace(report, taps=tuple(taps))

    def report(self, declared: tuple[str, ...], in_config: Iterable[str], diagnose: bool) -> Report:
        """`in_config` are the roundings that the checkpoint asks for. A backend may ignore them,
        and allowing for them would then hide its faults."""
        declared = (*declared, *recorded_declarations(self.dump))
        strict = self._declaring(declared, diagnose)
        offered = tuple(name for name in dict.fromkeys(in_config) if name not in declared)
        if strict.verdict != "fail" or not offered:
            return strict
        for names in dict.fromkeys([offered, *zip(offered)]):
            if _shows_its_rounding(strict, lenient := self._declaring(declared + names, False)):
                break
        else:
            return strict
        # A known mistake that reproduces the error settles it, so that is always looked for.
        if not strict.diagnosed:
            quiet = replace(self, manner=self.manner._replace(interactive=False))
            explained = quiet._declaring(declared, True).explanations
        else:
            explained = strict.explanations
        if explained:
            return strict
        flags = " ".join(f"--declare {name}" for name in names)
        if self.manner.interactive and diagnose:
            note(f"That failure may be the rounding that the config asks for: {flags}.")
        if lenient.failures and strict.diagnosed:
            lenient = self._declaring(declared + names, True)
        doubt = (
            "some errors are of the size of the rounding that the checkpoint's config asks for. "
            f"If this backend does round so, give {flags}"
        )
        return replace(between(strict, lenient, doubt), declared=strict.declared)
