"""The file that `llama-perplexity --kl-divergence-base` writes, and `--kl-divergence` reads.

After the magic come three int32 (a chunk's length C, the vocabulary V, the chunks) and the ids.
Each chunk then has a record for each position from C // 2 to C - 2: a step and a floor in float32,
and V uint16, filled to an even count. A log-probability is floor + step * value.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.files import staged
from kimi_ref.limits import check_limit
from kimi_ref.parity.dumps.entry import Entries, Entry
from kimi_ref.parity.dumps.metadata import IN_16_BIT_STEPS, Notes

MAGIC, SUFFIX = b"_logits_", ".kld"
RANGE = 16.0  # below the likeliest token, every value is the floor
KEPT = 20  # tokens of each record


def _record(vocabulary: int) -> np.dtype:
    values = ("values", "<u2", vocabulary + vocabulary % 2)
    return np.dtype([("step", "<f4"), ("floor", "<f4"), values])


def scored_positions(length: int) -> Tensor:
    return torch.arange(length // 2, length - 1)


def kl_base_entries(path: Path, notes: Notes) -> Entries:
    sizes = np.fromfile(path, "<i4", 3, offset=len(MAGIC)).tolist()
    with path.open("rb") as file:
        marked = file.read(len(MAGIC)) == MAGIC
    if not marked or len(sizes) < 3 or min(sizes) < 1 or sizes[0] < 3:
        raise InputError(
            f"{path}: the header of llama.cpp's base file is damaged, as it is if llama-perplexity "
            "stopped early or had too little text"
        )
    length, vocabulary, chunks = sizes
    check_limit(path, length * chunks, "tokens")
    check_limit(path, vocabulary, "vocabulary entries")
    positions, start = scored_positions(length), len(MAGIC) + 4 * (3 + length * chunks)
    if (size := path.stat().st_size) != start + chunks * len(positions) * _record(
        vocabulary
    ).itemsize:
        raise InputError(
            f"{path}: its {size:,} bytes are not {chunks} whole chunks of {length} tokens"
        )
    ids = np.fromfile(path, "<i4", length * chunks, offset=len(MAGIC) + 12).astype(np.int64)
    listed, logprobs = [], []
    for record in np.memmap(path, _record(vocabulary), "r", start):
        top = torch.from_numpy(record["values"][:vocabulary].astype(np.int32)).topk(
            min(KEPT, vocabulary)
        )
        listed.append(top.indices.masked_fill(top.values == 0, -1))
        logprobs.append(float(record["floor"]) + float(record["step"]) * top.values)
    notes.declared[IN_16_BIT_STEPS] = "the file's format"
    tensors = {
        "input_ids": torch.from_numpy(ids).view(chunks, length),
        "logit_positions": positions[None],
        "top_ids": torch.stack(listed).unflatten(0, (chunks, -1)),
        "top_logprobs": torch.stack(logprobs).unflatten(0, (chunks, -1)),
    }
    return {name: Entry.of(name, value) for name, value in tensors.items()}


def write_kl_base(path: Path, ids: Tensor, vocabulary: int, logits: Iterable[Tensor]) -> None:
    """ids [chunks, C]; for each chunk, its logits at the `scored_positions` [positions, V]"""
    with staged(path) as scratch, scratch.open("wb") as file:
        header = [ids.shape[1], vocabulary, len(ids), *ids.flatten().tolist()]
        file.write(MAGIC + np.array(header, "<i4").tobytes())
        for chunk in logits:
            logprobs = chunk.cpu().double().log_softmax(1)
            top = logprobs.amax(1, keepdim=True)
            floor = logprobs.amin(1, keepdim=True).maximum(top - RANGE)
            step, records = (top - floor) / 65535, np.zeros(len(chunk), _record(vocabulary))
            records["step"], records["floor"] = step[:, 0].numpy(), floor[:, 0].numpy()
            values = ((logprobs - floor) / step).nan_to_num(0).round().clamp(min=0)
            records["values"][:, :vocabulary] = values.numpy()
            file.write(records.tobytes())
