"""A kit's layout, and what it knows about the dumps that a user has put in it."""

import os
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


def _absolute(path: Path) -> Path:
    """Links are not followed: a dump belongs to the kit that it was linked into."""
    return Path(os.path.abspath(path))  # noqa: PTH100


@dataclass(frozen=True)
class Kit:
    root: Path
    pictures: dict[str, list[list[Path]]]  # of every probe: each item's frames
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
        pictures = {
            name: [
                [root / file for file in item] for item in probes.section(name).get("pictures", [])
            ]
            for name in probes.values
        }
        return cls(root, pictures, frozenset(map(str, filter(None, marks))))

    @classmethod
    def around(cls, path: Path) -> "Kit | None":
        """The kit in which a dump lies."""
        return next(filter(None, map(cls.find, _absolute(path).parents)), None)

    def owns(self, path: Path) -> bool:
        """Whether the kit wrote it. A user's files anywhere else, even among these, are dumps."""
        if path.parent.parent != self.root / PROBES:
            return path == self.root / C_HEADER.name
        if path.name == RAW_INPUTS and path.is_dir():
            names = dict.fromkeys(file.stem for file in path.glob("[!.]*"))
            return len(input_names(names)) == len(names)  # type: ignore[arg-type]
        return path.name in (INPUTS_FILE, GOLDEN, PICTURES)

    def inputs(self, probe: str) -> Dump:
        return open_dump(self.root / PROBES / probe / INPUTS_FILE)

    def probe_named_by(self, path: Path) -> str | None:
        """The probe that a dump, or a folder above it, is named after."""
        names = [part.partition(".")[0] for part in _absolute(path).relative_to(self.root).parts]
        return next((name for name in reversed(names) if name in self.pictures), None)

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
