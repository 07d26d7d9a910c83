"""Raw files, which any language can write: `<name>.<type>` holds little-endian values alone.

They have no shape. It follows from the run's inputs, so only the judge can check their size.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.limits import check_limit
from kimi_ref.parity.dumps.entry import Entry
from kimi_ref.parity.dumps.inputs import BATCH_SIZE, INPUTS

C_HEADER = Path(__file__).with_name("kimi_dump.h")  # writes such files from C and C++
OPEN_MARK = ".kimi_dump_open"  # which that header leaves in a folder until its run has ended well
RAW_DTYPES = {
    ".f64": torch.float64,
    ".f32": torch.float32,
    ".bf16": torch.bfloat16,
    ".f16": torch.float16,
    ".i32": torch.int32,
    ".i64": torch.int64,
}
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by bytes; NumPy has no bfloat16


def raw_entry(path: Path) -> Entry:
    dtype, size = RAW_DTYPES[path.suffix.lower()], path.stat().st_size
    check_limit(path, size, "unpacked bytes in one tensor")
    count, left_over = divmod(size, dtype.itemsize)
    if left_over:
        raise InputError(
            f"{path}: its {size:,} bytes are not a whole number of {dtype.itemsize}-byte values; "
            "it is truncated, or its suffix names the wrong type"
        )

    def read() -> Tensor:
        try:
            bits = np.fromfile(path, f"<i{dtype.itemsize}")
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
        if len(bits) != count:
            raise InputError(f"{path}: changed size since it was opened; is the run still going?")
        return torch.from_numpy(bits.astype(f"=i{dtype.itemsize}", copy=False)).view(dtype)

    return Entry(path.stem, (count,), read, raw_file=path.name)


def write_raw(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Write each tensor into a folder, and `batch_size` if the inputs have more than one row.

    A type that has no suffix is widened to float32 or int32.
    """
    for name in ("input_ids", "inputs_embeds"):
        if name in tensors and tensors[name].ndim == INPUTS[name] and len(tensors[name]) > 1:
            tensors = {**tensors, BATCH_SIZE: torch.tensor([len(tensors[name])]).int()}
    suffixes = {dtype: suffix for suffix, dtype in RAW_DTYPES.items()}
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in tensors.items():
        if value.dtype not in suffixes:
            value = value.float() if value.is_floating_point() else value.int()
        bits = value.detach().cpu().view(_BITS[value.itemsize]).numpy()
        bits.astype(f"<i{value.itemsize}").tofile(folder / f"{name}{suffixes[value.dtype]}")
