"""The graph: the model as a chain of units, each of which reads some taps and writes others.

Which taps a dump holds decides where a run can start, and what can reach each tap. Those are all
questions to the graph.
"""

from collections.abc import Callable, Container, Iterable
from copy import copy

from kimi_ref.config import Config
from kimi_ref.parity.run.case import Case
from kimi_ref.parity.run.taps import BRANCHES, Tap, tap_table, units_of
from kimi_ref.weights.part import Part


class Graph:
    """`taps` are those that are held, and `judged` those of them in the chosen part."""

    def __init__(self, config: Config, held: Container[str], case: Case, part: Part) -> None:
        self.config, self.part = config, part
        self.table, self.units = tap_table(config), units_of(config)
        # The tower matters to the text only where its features are merged into the prompt.
        self.has_media, self.merges = bool(case.grids), case.prompt is not None
        self.taps = {name: tap for name, tap in self.table.items() if name in held}
        self.judged = [tap for tap in self.taps.values() if part.holds(tap.module)]
        self.in_order = list(self.table.values())  # of execution
        self.order = {name: n for n, name in enumerate(self.table)}
        self.embedding = next(n for n, unit in enumerate(self.units) if unit.kind == "embedding")
        self.embedded = self.units[self.embedding + 1].reads[0]  # what the first layer is given
        self.held_in = self._by_unit(x for x in self.taps.values() if x.kind != "scores")
        self.choices_in = self._by_unit(tap for tap in self.in_order if tap.kind == "choice")

    def _by_unit(self, taps: Iterable[Tap]) -> list[list[Tap]]:
        found: list[list[Tap]] = [[] for _ in self.units]
        for tap in taps:
            found[tap.unit].append(tap)
        return found

    def anchoring(self, keep: Callable[[Tap], bool]) -> "Graph":
        """The same graph, in which a run stops at only some of the taps and choices."""
        other = copy(self)
        other.held_in, other.choices_in = (
            [list(filter(keep, taps)) for taps in found]
            for found in (self.held_in, self.choices_in)
        )
        return other

    def judging(self, keep: Callable[[Tap], bool]) -> "Graph":
        other = copy(self)
        other.judged = list(filter(keep, self.judged))
        return other

    def runs(self, unit: int) -> bool:
        """Whether the inputs reach a unit."""
        return self.has_media or self.units[unit].half == "text"

    def holder(self, name: str) -> Tap | None:
        """The held tap that has this value."""
        same = "inputs_embeds" if name == self.embedded else name
        return self.taps.get(name) or self.taps.get(same)

    def _gives(self, name: str) -> bool:
        """Embeddings need no tap, since they follow from the ids without running a layer."""
        embeds = name == self.embedded and self.start(self.embedding) is not None
        return embeds or bool(self.holder(name))

    def start(self, index: int) -> tuple[str, ...] | None:
        """The taps that give the state before a unit; None if earlier units must run for that."""
        unit = self.units[index]
        if not unit.reads or (index == self.embedding and not self.merges):
            return ()
        stream, *blocks = unit.reads
        if not self._gives(stream) and unit.has_branches:
            stream = f"{unit.paths[0]}.input"
        return (stream, *blocks) if all(map(self._gives, (stream, *blocks))) else None

    def opens_a_span(self, index: int) -> bool:
        if not (start := self.start(index)):
            return start is not None
        # A unit's own input is judged against the unit before, unless that is outside the part.
        if start[0] == f"{self.units[index].paths[0]}.input":
            return start[0] in self.taps and not self.part.holds(self.units[index - 1].paths[0])
        return True

    def spans(self) -> list[range]:
        """The runs of units that can be judged without running what precedes them."""
        judged = {tap.unit for tap in self.judged}
        starts = list(filter(self.opens_a_span, range(max(judged, default=-1) + 1)))
        return [
            range(start, max(inside) + 1)
            for start, stop in zip(starts, [*starts[1:], len(self.units)], strict=False)
            if (inside := judged & set(range(start, stop)))
        ]

    def stage(self, tap: Tap, first_unit: int) -> list[Tap]:
        """The model's taps since the last one that is held on the stream, this one included."""
        stage = [tap]
        for other in map(self.in_order.__getitem__, reversed(range(self.order[tap.name]))):
            if (other.name in self.taps and other.carries_stream) or other.unit < first_unit:
                break
            if self.runs(other.unit):
                stage.append(other)
        return stage[::-1]

    def has_untapped_branch(self, unit: int) -> bool:
        return self.units[unit].has_branches and sum(x.is_branch for x in self.held_in[unit]) < 2

    def held_before(self, names: Iterable[str], end: int) -> bool:
        return any(name in self.taps and self.order[name] < end for name in names)

    def known_before(self, branch: str, tap: Tap) -> Tap | None:
        """A branch's tap, if it is held and the branch has ended before `tap`."""
        ended = self.held_before([branch], self.order[tap.name])
        return self.taps[branch] if ended and not tap.module.startswith(branch) else None

    def sealed_branch(self, tap: Tap) -> str | None:
        """The decoder's branch that a tap lies in, if what that branch reads is held too."""
        unit = self.units[tap.unit]
        if unit.kind != "layer" or tap.module == (layer := unit.paths[0]):
            return None
        name = tap.module.removeprefix(f"{layer}.").partition(".")[0]
        norm = "input_layernorm" if name == "self_attn" else "post_attention_layernorm"
        inputs = (f"{layer}.{norm}", f"{layer}.{name}.input")
        sealed = name in BRANCHES and self.held_before(inputs, self.order[tap.name])
        return f"{layer}.{name}" if sealed else None

    def untapped_state(self, index: int, tap: Tap) -> list[str]:
        """The taps of the state before a unit that are not held, if that state reaches `tap`."""
        unit, normed = self.units[index], self.units[-1].paths[-2] in self.taps
        if (tap.rows == "logits" and normed) or self.sealed_branch(tap):
            return []
        own = f"{unit.paths[0]}.input" in self.taps or index == self.embedding + 1
        # The embeddings hold round-off only where they hold a result of the tower that has no tap.
        exact = self.start(self.embedding) is not None
        lacking = (name for name in unit.reads[own:] if not self.holder(name))
        return [name for name in lacking if not (exact and name == self.embedded)]

    def open_choices(self, units: range, tap: Tap | None = None) -> list[Tap]:
        """The choices in `units` that are not held, and whose effect can still reach `tap`.

        Without a tap: those whose effect can reach beyond the units.
        """
        end = self.order[tap.name] if tap else len(self.order)
        size, found = self.config.text.block_size, []
        for site in (site for unit in units for site in self.choices_in[unit]):
            if site.name in self.taps or self.order[site.name] > end:
                continue
            covers = [site.name.rsplit(".", 2)[0]]  # taps that overwrite all that it changed
            for unit in self.units[site.unit : units.stop]:
                if size and unit.number % size == 0 and len(covers) > 1:
                    break  # it has been pushed on the stack of attention residuals
                covers += [unit.paths[0]] if unit.kind == "layer" else []
            if not self.held_before(covers, end):
                found.append(site)
        return found

    def stays_in_its_token(self, site: Tap, tap: Tap) -> bool:
        """Whether no attention can have carried a choice's effect to later tokens before `tap`."""
        end = self.order[tap.name]
        for unit in self.units[site.unit + 1 : tap.unit + 1]:
            attention = f"{unit.paths[0]}.self_attn"
            cuts = [f"{unit.paths[0]}.input_layernorm", f"{attention}.input", attention]
            mixes = unit.kind == "layer" and self.order[f"{attention}.input"] < end
            if mixes and not self.held_before(cuts, end):
                return False
        return True
