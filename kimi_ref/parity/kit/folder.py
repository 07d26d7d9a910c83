"""A kit's layout, and what it knows about the dumps that a user has put in it."""

from dataclasses import dataclass
from pathlib import Path

import torch

from kimi_ref.errors import InputError
from kimi_ref.files import read_json
from kimi_ref.parity.dumps import Dump, open_dump
from kimi_ref.parity.dumps.inputs import input_names
from kimi_ref.parity.dumps.raw import C_HEADER
from kimi_ref.parity.kit.golden import fingerprint
from kimi_ref.parity.report import Report
from kimi_ref.weights.config.fields import Fields

FORMAT_VERSION = 1
INDEX, CHECKPOINT, PROBES, DUMPS = "kit.json", "checkpoint", "probes", "dumps"
# In each probe's folder:
RAW_INPUTS, INPUTS_FILE, GOLDEN, PICTURES = "inputs", "inputs.safetensors", "golden", "pictures"


@dataclass(frozen=True)
class Kit:
    root: Path
    probes: tuple[str, ...]
    fingerprints: frozenset[str]  # of the golden results

    @classmethod
    def find(cls, root: Path) -> "Kit | None":
        if not ((root / INDEX).is_file() and (root / PROBES).is_dir()):
            return None
        index = Fields(read_json(root / INDEX), f"{root / INDEX}: ")
        index.one_of("format_version", FORMAT_VERSION)
        probes = index.section("probes")
        taps = [probes.section(name).section("golden") for name in probes.values]
        marks = (
            golden.section(tap).get("fingerprint", None) for golden in taps for tap in golden.values
        )
        return cls(root, tuple(probes.values), frozenset(map(str, filter(None, marks))))

    def owns(self, path: Path) -> bool:
        """Whether the kit wrote it. A user's files anywhere else, even among these, are dumps."""
        if path.parent.parent != self.root / PROBES:
            return path == self.root / C_HEADER.name
        if path.name == RAW_INPUTS and path.is_dir():
            names = dict.fromkeys(file.stem for file in path.glob("[!.]*"))
            return len(input_names(names)) == len(names)  # type: ignore[arg-type]
        return path.name in (INPUTS_FILE, GOLDEN, PICTURES)

    def probe_of(self, path: Path) -> str | None:
        """The probe that a dump, or a folder above it, is named after."""
        names = [part.partition(".")[0] for part in path.relative_to(self.root).parts]
        return next((name for name in reversed(names) if name in self.probes), None)

    def with_inputs(self, dump: Dump, probe: str) -> Dump:
        """Lend a probe's inputs to a dump that has none, or that has the probe's ids.

        A dump that has ids states its own steps, since nothing else shows that it took any.
        """
        own, inputs = input_names(dump), open_dump(self.root / PROBES / probe / INPUTS_FILE)
        lent = {name: entry for name, entry in inputs.entries.items() if name not in own}
        if own:
            ids = inputs["input_ids"].flatten().long()
            if "input_ids" not in own or not dump["input_ids"].flatten().long().equal(ids):
                return dump
            lent.pop("step_lengths", None)
            lent["input_ids"] = inputs.entries["input_ids"]  # with its shape
        return Dump(dump.where, dump.entries | lent, dump.notes)

    def refuse_golden(self, dump: Dump, report: Report) -> None:
        """A golden result may start a part, but must not be judged as the port's."""
        judged = {tap.name for tap in report.taps if tap.status != "given"}
        judged |= {tap.tap for tap in report.taps if tap.status != "given"}
        for name in (name for name in dump if name in judged or dump.spelling(name) in judged):
            value = dump[name]
            wide = value.dtype in (torch.float32, torch.float64)
            if wide and fingerprint(value) in self.fingerprints:
                raise InputError(
                    f"{dump.where}: {dump.spelling(name)} is a copy of the kit's golden result, "
                    "which says nothing of a port"
                )
