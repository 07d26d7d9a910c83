"""A suspect is a known mistake, at the places from which it could reach a failing tap."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from torch import Tensor, nn

from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.arithmetic.twins import Alteration
from kimi_ref.parity.diagnosis.fitting import fit_constant
from kimi_ref.parity.mistakes import Mistake
from kimi_ref.parity.mistakes.catalogue import Site
from kimi_ref.parity.report.results import Explanation
from kimi_ref.parity.run.graph import Graph
from kimi_ref.parity.run.taps import Tap

NAMES = 2  # at most, for one failure


class Suspect(NamedTuple):
    mistake: Mistake
    sites: Sequence[Site]
    units: Sequence[int]  # of each site
    alone: str | None = None  # where, if in only some of the places that it could be
    guess: float | None = None  # the constant that a screen found
    misfit: float = 0.0  # on that screen

    def making(self, value: float | None) -> Alteration:
        paths, config = {site.path for site in self.sites}, self.sites[0].config

        def make(root: nn.Module, path: str) -> None:
            for site in self.mistake.sites(root, path, config):
                if site.path in paths:
                    self.mistake.make(site, value)

        return make

    def fitted(self, residual: Callable[[float], Tensor], start: Tensor | None) -> float | None:
        """The constant, if it has one, that brings a run closest to the dump. Without the
        residual at the `start`, it is only the best of the usual values."""
        if not (constant := self.mistake.constant):
            return None
        right = constant.right(self.sites[0])
        anchor = (right, start) if constant.fitted and start is not None and right else None
        return fit_constant(residual, constant.wrong_values(self.sites[0]), anchor, self.guess)

    def right(self) -> float | None:
        return self.mistake.constant.right(self.sites[0]) if self.mistake.constant else None

    def is_plausible(self, value: float | None) -> bool:
        constant = self.mistake.constant
        return not constant or value is None or constant.plausible(self.sites[0], value)

    def explanation(self, value: float | None) -> Explanation:
        fix = self.mistake.fix.format(value=f"{value or 0:.6g}", right=f"{self.right() or 0:.6g}")
        fix = f"{fix.removesuffix('.')} (only in {self.alone})." if self.alone else fix
        return Explanation(name=self.mistake.name, fix=fix, constant=value)

    def at_each_site(self) -> Iterator["Suspect"]:
        for site, unit in zip(self.sites, self.units, strict=True):
            yield Suspect(self.mistake, [site], [unit], site.path)

    def in_each_unit(self, graph: Graph) -> Iterator["Suspect"]:
        for unit, group in groupby(zip(self.sites, self.units, strict=True), lambda x: x[1]):
            if len(sites := [site for site, _ in group]) < len(self.sites):
                where = graph.units[unit].paths[0] if sites[1:] else sites[0].path
                yield Suspect(self.mistake, sites, [unit] * len(sites), where)


def _reaches(graph: Graph, path: str, tap: Tap) -> bool:
    """Whether a module runs before the tap, and no tap on the way overwrites its result."""
    end, parts, branch = graph.order[tap.name], path.split("."), graph.sealed_branch(tap)
    if branch and not f"{path}.".startswith(f"{branch}."):
        return False
    if all(graph.held_before([f"{path}.topk_{name}"], end) for name in ("idx", "weight")):
        return False
    above = [".".join(parts[: n + 1]) for n in range(len(parts))]
    starts_later = any(graph.order.get(f"{name}.input", -1) > end for name in above)
    return not (starts_later or graph.held_before(above, end))


def suspects_in(
    dump: AlignedDump, units: range, mistakes: Iterable[Mistake], tap: Tap
) -> Iterator[Suspect]:
    model, graph, rows = dump.model, dump.graph, dump.whole.case.rows
    for mistake in mistakes:
        found = [
            (site, unit)
            for unit in filter(graph.runs, units)
            for path in graph.units[unit].paths
            for site in mistake.sites(model.get_submodule(path), path, model.config)
            if _reaches(graph, site.path, tap)
        ]
        if found and (not mistake.needs or (rows and rows.has(mistake.needs))):
            yield Suspect(mistake, *zip(*found, strict=True))
