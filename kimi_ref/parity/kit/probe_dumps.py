"""A probe's dump is held to the probe's inputs, whatever inputs the port saved in it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kimi_ref.model import Kimi
from kimi_ref.parity.dumps import Dump
from kimi_ref.parity.dumps.inputs import input_names
from kimi_ref.parity.kit.folder import Kit
from kimi_ref.parity.probes.idle import rotates
from kimi_ref.parity.run.case import Case, plan_case

MEDIA = {"pixel_values", "grid_thws"}
_INSERTED = -1  # stands for the id of a token of media


def kit_around(source: Any) -> tuple[Kit, Path] | None:
    """Of a dump that is a path, or a path for each rank."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    kit = Kit.around(Path(first)) if isinstance(first, str | os.PathLike) else None
    return (kit, Path(first)) if kit else None


def _same_ids(dump: Dump, inputs: Dump) -> bool:
    return dump["input_ids"].flatten().double().equal(inputs["input_ids"].flatten().double())


def _sequences(case: Case) -> Iterator[Tensor]:
    """[2, T] for each: its ids, with media inserted, and their distances from its first token."""
    assert case.rows
    ids = case.inputs["input_ids"].cpu().flatten()
    if case.prompt:
        rows = case.prompt.source.cpu().flatten()
        ids = torch.cat([ids, ids.new_tensor([_INSERTED])])[rows.clamp(max=len(ids))]
    tokens = torch.stack([ids, case.rows.positions.cpu().expand_as(case.rows.real).flatten()])
    for rows in case.rows.paths:
        yield tokens[:, rows] - torch.tensor([[0], [tokens[1, rows[0]]]])


@dataclass(frozen=True)
class ProbeDump:
    kit: Kit
    probe: str
    own: Dump  # as the port saved it

    @classmethod
    def find(cls, kit: Kit, path: Path, dump: Dump, as_given: bool) -> "ProbeDump | None":
        """It is named after a probe or, unless its inputs are meant as given, has a probe's ids."""
        probe = kit.probe_named_by(path)
        if not probe and not as_given and "input_ids" in dump:
            probe = next((name for name in kit.pictures if _same_ids(dump, kit.inputs(name))), None)
        return cls(kit, probe, dump) if probe else None

    @property
    def pictures(self) -> list[Path | tuple[Path, ...]] | None:
        """What its pixels must have been made from, if it has its own."""
        items = self.kit.pictures[self.probe] if input_names(self.own).keys() & MEDIA else []
        return [tuple(frames) if frames[1:] else frames[0] for frames in items] or None

    def completed(self) -> Dump:
        """With the inputs that it lacks. One that has ids states its own steps, since nothing
        else shows that it took any; and traffic has neither masks nor packing."""
        own, inputs = input_names(self.own), self.kit.inputs(self.probe)
        lent = set(inputs) - own.keys()
        if "input_ids" in own:
            fits, is_traffic = _same_ids(self.own, inputs), "previous_rows" in own
            lent &= MEDIA | {"position_ids"} if is_traffic else lent - {"step_lengths"}
            lent &= lent if fits else MEDIA
            lent |= {"input_ids"} if fits and not is_traffic else set()  # for their shape
        return self.own.with_entries({name: inputs.entries[name] for name in lent})

    def departures(self, model: Kimi, case: Case) -> dict[str, str]:
        """The input, if any, by which a run is not the probe's -> how.

        A port may lay the sequences out in its own way, and carry on past their ends.
        """
        ran = list(_sequences(case))
        own, inputs = input_names(self.own), self.kit.inputs(self.probe)
        for n, asked in enumerate(_sequences(plan_case(model, dict(inputs)))):
            starts = (x[:, : asked.shape[1]] for x in ran)
            alike = [x for x in starts if x[0].equal(asked[0])]
            which = f"sequence {n} of the probe {self.probe}"
            if not alike:
                layout = [
                    own[x] for x in ("attention_mask", "cu_seqlens", "sequence_ids") if x in own
                ]
                fits = "input_ids" not in own or _same_ids(self.own, inputs)
                name = next(iter(layout), "input_ids") if fits else "input_ids"
                return {name: f"the run does not hold {which}, with its {asked.shape[1]} tokens"}
            if rotates(model.config.text) and not any(x.equal(asked) for x in alike):
                token = int((alike[0][1] != asked[1]).nonzero()[0])
                return {
                    "position_ids": f"token {token} of {which} is {int(asked[1, token])} positions "
                    f"after the first, but the run has it {int(alike[0][1, token])} after"
                }
        return {}
