"""The folders that SGLang's two dumpers write."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.entry import Entries, Entry, SetAside
from kimi_ref.parity.dumps.formats import load_torch
from kimi_ref.parity.dumps.sglang_batches import Batch, batch_segments
from kimi_ref.parity.dumps.steps import join_calls
from kimi_ref.parity.dumps.traffic import Segment
from kimi_ref.parity.dumps.values import as_entry, mapping_entries

HOOKED = "non_intrusive__"
# Dumped again by every module that is given one.
PER_PASS = ("input_ids", "positions", "seq_lens", "req_pool_indices", "rids")
BATCH_FIELD = re.compile(r".*\.forward_batch_info\.")

Step = dict[str, list[Path]]
"""The dumper's files of one forward pass: for each name, one for each time that it was dumped."""


def file_tags(path: Path) -> dict[str, str]:
    """The tags of `step=0___rank=0___dump_index=1___name=x.pt`; none for any other file."""
    tags = dict(tag.partition("=")[::2] for tag in path.stem.split("___"))
    return tags if path.suffix == ".pt" and {"name", "rank", "dump_index"} <= tags.keys() else {}


def is_pass_file(path: Path) -> bool:
    return bool(re.fullmatch(r"Pass\d+\.pt", path.name))


def rank_of_folder(path: Path) -> int | None:
    found = re.fullmatch(r"TP\d+_PP\d+_Rank(\d+)_pid\d+", path.name)
    return int(found[1]) if found else None


def map_for(ranks: list[list[Entries]]) -> str:
    """The shipped map for a dump of hooked modules. K3's MoE is handed the stream, and adds it."""
    names = (name for passes in ranks for entries in passes for name in entries)
    return "sglang-k3" if any(n.endswith(".mlp.inputs.prefix_sum") for n in names) else "sglang"


def _name(tags: dict[str, str]) -> str:
    """A hooked module's outputs are named as `record` names them."""
    name = tags["name"]
    if not name.startswith(HOOKED):  # by hand, perhaps once in each layer
        numbered = "layer_id" in tags and name not in PER_PASS and "layers." not in name
        return f"layers.{tags['layer_id']}.{name}" if numbered else name
    name = re.sub(r"\.output(\.0)?$", "", name.removeprefix(HOOKED))
    return re.sub(r"\.output\.(\d+)$", r":\1", name)


def _value(path: Path) -> Any:
    saved = load_torch(path)
    return saved.get("value") if isinstance(saved, Mapping) else saved


def _dumped(path: Path, name: str) -> Entry:
    # Loaded again to be read, since a process cannot keep so many files mapped.
    shape = as_entry(name, _value(path)).shape
    return Entry(name, shape, lambda: as_entry(name, _value(path)).read())


def dumper_steps(files: list[Path]) -> list[list[Step]]:
    """Each rank's forward passes."""
    found = []
    for path in files:
        tags = file_tags(path)
        order = tags["rank"], tags.get("step", "0"), tags["dump_index"]
        try:
            rank, step, index = map(int, order)
        except ValueError as error:
            raise InputError(f"{path}: rank, step and dump_index must be numbers") from error
        found.append((rank, step, index, _name(tags), path))
    ranks: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for rank, step, _, name, path in sorted(found):
        ranks[rank][step][name].append(path)
    return [[dict(step) for step in steps.values()] for steps in ranks.values()]


def step_entries(step: Step, set_aside: SetAside) -> Entries:
    calls = {
        name: [_dumped(path, name) for path in (paths[:1] if name in PER_PASS else paths)]
        for name, paths in step.items()
    }
    return join_calls(calls, set_aside)


def _batch(step: Step) -> Batch:
    if len(step["req_pool_indices"]) > 1:  # the model alone is handed them, once
        raise InputError(
            f"{step['req_pool_indices'][1].name}: a second forward pass in one step, as "
            "FlashInfer's autotuning runs; add --disable-flashinfer-autotune"
        )
    values = (_value(step[name][0]) for name in Batch._fields)
    lists = [x.flatten().tolist() if isinstance(x, Tensor) else x for x in values]
    if not all(isinstance(x, list) and all(isinstance(v, int | str) for v in x) for x in lists):
        raise InputError(f"{', '.join(Batch._fields)}: expected lists of names or whole numbers")
    return Batch(*lists)


def dumped_traffic(steps: list[Step]) -> list[list[Segment]] | None:
    """Each pass's requests. None if the dump does not say, or holds only one."""
    if not all(step.keys() >= set(PER_PASS) for step in steps):
        return None
    segments = batch_segments([_batch(step) for step in steps])
    return segments if len({s.request for found in segments for s in found}) > 1 else None


def pass_entries(path: Path, set_aside: SetAside) -> Entries:
    """A file of `--debug-tensor-dump-output-folder`, written as the decoder returns."""
    if not isinstance(saved := load_torch(path), Mapping):
        raise InputError(f"{path}: expected a dict of tensors")
    outputs = {
        BATCH_FIELD.sub("", str(name)): tuple(value) if isinstance(value, list) else value
        for name, value in saved.items()
    }
    entries = mapping_entries(outputs)
    for name in [name for name in entries if name.endswith("logits_processor")]:
        set_aside[entries.pop(name).spelling] = "saved one pass late"
    return entries
