"""The folders that SGLang's two dumpers write."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.entry import Entries, Entry, SetAside
from kimi_ref.parity.dumps.formats import load_torch
from kimi_ref.parity.dumps.steps import join_calls
from kimi_ref.parity.dumps.values import as_entry, mapping_entries

HOOKED = "non_intrusive__"
# Dumped again by every module that is given one.
PER_PASS = ("input_ids", "positions", "seq_lens", "req_pool_indices", "rids")
BATCH_FIELD = re.compile(r".*\.forward_batch_info\.")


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


def _dumped(path: Path, name: str) -> Entry:
    def load() -> Entry:
        saved = load_torch(path)
        return as_entry(name, saved.get("value") if isinstance(saved, Mapping) else saved)

    # Loaded again to be read, since a process cannot keep so many files mapped.
    return Entry(name, load().shape, lambda: load().read())


def dumper_ranks(files: list[Path], set_aside: SetAside) -> list[list[Entries]]:
    """Each rank's passes, from the dumper's one file for each tensor."""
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
        if not (calls := ranks[rank][step][name]) or name not in PER_PASS:
            calls.append(_dumped(path, name))
    return [[join_calls(calls, set_aside) for calls in steps.values()] for steps in ranks.values()]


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
