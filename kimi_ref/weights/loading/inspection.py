"""What `kimi-ref inspect` finds: every problem of a checkpoint, from its headers alone."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kimi_ref.errors import printable
from kimi_ref.presets import RELEASES, Storage
from kimi_ref.weights.loading.accounting import find_problems
from kimi_ref.weights.loading.checkpoint import is_there, many_names, readable_size
from kimi_ref.weights.loading.folder import Folder
from kimi_ref.weights.loading.store import Weights
from kimi_ref.weights.part import Part
from kimi_ref.weights.patterns import group_names


@dataclass(frozen=True)
class Group:
    pattern: str
    count: int
    detail: str = ""


@dataclass(frozen=True)
class Inspection:
    folder: str
    release: str
    tensor_count: int
    file_bytes: int
    absent_shards: list[str]
    missing: list[Group]
    extra: list[Group]
    misshapen: list[Group]
    narrowed: list[Group]  # 16 bits where the release has float32; these load
    undecodable: list[Group] = field(default_factory=list)  # in a format with no decoder here
    declarations: list[str] = field(default_factory=list)  # the arithmetic that its config asks for
    defaults: dict[str, Any] = field(default_factory=dict)  # taken for keys that its config lacks

    @property
    def ok(self) -> bool:
        return self.verdict == "pass"

    @property
    def verdict(self) -> str:
        if self.absent_shards or self.missing or self.extra or self.misshapen:
            return "fail"
        return "inconclusive" if self.undecodable else "pass"

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": 1, "verdict": self.verdict, **asdict(self)}

    def __str__(self) -> str:
        kinds = {"missing": self.missing, "extra": self.extra, "misshapen": self.misshapen}
        counts = [f"{sum(g.count for g in found):,} {kind}" for kind, found in kinds.items()]
        headlines = {
            "pass": "every tensor is accounted for",
            "fail": ", ".join(counts),
            "inconclusive": "some weights are in a format that cannot be decoded or checked",
        }
        lines = [
            f"{self.verdict.upper()}: {headlines[self.verdict]}",
            f"{self.folder}: {self.release}, {self.tensor_count:,} tensors, "
            + readable_size(self.file_bytes),
            *(f"absent shard: {shard}" for shard in self.absent_shards),
        ]
        if self.declarations:
            lines.append(f"its config declares: {', '.join(self.declarations)}")
        lines += [
            f"its config lacks {key}, so the default holds: {json.dumps(value)}"
            for key, value in self.defaults.items()
        ]
        kinds |= {"narrowed": self.narrowed, "undecodable": self.undecodable}
        for kind, groups in kinds.items():
            lines += [f"{kind:9} {g.count:7,}  {g.pattern} {g.detail}".rstrip() for g in groups]
        return "\n".join(map(printable, lines))


def _narrowed(weights: Weights, release: str) -> Iterator[tuple[str, str, str]]:
    # A backend may round what else K3 stores in float32.
    kept = tuple(set(RELEASES[release].storage.float32) & set(Storage.float32))
    for name, header in weights.source.headers.items():
        if header.dtype in ("BF16", "F16") and name.endswith(kept):
            yield "narrowed", name, f"is {header.dtype}, where the release has F32"


@many_names()
def inspect_checkpoint(
    folder: str | os.PathLike[str],
    layers: str | Iterable[int] | None = None,
    only: str | None = None,
) -> Inspection:
    """With `layers` or `only`, tensors outside that part may be absent."""
    found = Folder.find(Path(folder))
    part = Part.of(found.config, layers, only)
    shards = found.shards(part.holds)
    present = {shard: shards[shard] for shard in shards if is_there(found.path / shard)}
    weights = found.weights(present)
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for kind, name, detail in [*find_problems(weights, part), *_narrowed(weights, found.release)]:
        names[kind, detail].append(name)
    kinds = ("missing", "extra", "misshapen", "narrowed", "undecodable")
    groups: dict[str, list[Group]] = {kind: [] for kind in kinds}
    for (kind, detail), alike in names.items():
        groups[kind] += [Group(pattern, count, detail) for pattern, count in group_names(alike)]
    return Inspection(
        folder=str(folder),
        release=found.release,
        tensor_count=len(weights.source.headers),
        file_bytes=sum((found.path / shard).stat().st_size for shard in present),
        absent_shards=[shard for shard in shards if shards[shard] and shard not in present],
        declarations=list(weights.declarations()),
        defaults=found.defaults,
        **groups,
    )
