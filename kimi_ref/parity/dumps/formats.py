"""One file to its entries: safetensors, .npz, .npy, .pt or raw. No data is read, no code run."""

import math
import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from numpy.lib import format as npy
from torch import Tensor

from kimi_ref.errors import InputError, is_out_of_memory
from kimi_ref.files import TRACE_HEADER, refuse_lfs_pointer
from kimi_ref.limits import check_limit
from kimi_ref.parity.dumps import kl_base
from kimi_ref.parity.dumps.entry import Entries, Entry
from kimi_ref.parity.dumps.metadata import METADATA, UNFINISHED, Notes
from kimi_ref.parity.dumps.raw import RAW_DTYPES, raw_entry
from kimi_ref.parity.dumps.replies import REPLY_SUFFIXES, reply_entries
from kimi_ref.parity.dumps.values import from_numpy, mapping_entries
from kimi_ref.weights.safetensors_io import open_safetensors

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    """Damaged files make zipfile, NumPy and torch raise almost anything."""
    try:
        yield
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if path.is_file():
            refuse_lfs_pointer(path)
        cause = "" if isinstance(error, pickle.UnpicklingError) else f" ({str(error)[:120]})"
        raise InputError(f"{path}: truncated, or not {kind} file{cause}") from error


def safetensors_entries(path: Path, notes: Notes) -> Entries:
    def read(name: str) -> Tensor:
        with open_safetensors(path) as file:
            return file.get_tensor(name)

    with open_safetensors(path) as file:
        notes.read(path, file.metadata() or {})
        names = file.keys()
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    return {
        name: Entry(name, shape, partial(read, name), mapped=True) for name, shape in shapes.items()
    }


def _array_entry(path: Path, name: str, file: IO[bytes], size: int, reopen: Opener) -> Entry:
    old = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise InputError(f"{path}: {name} holds pickled objects, which are never loaded")
    if dtype.kind not in "biuf" and (dtype.str[1:] != "V2" or dtype.names):
        return Entry.unreadable(name, f"{path}: {name} holds {dtype}; save it as float32")
    needed = math.prod(shape) * dtype.itemsize
    check_limit(f"{path}: {name}", needed, "unpacked bytes in one tensor")
    if (held := size - file.tell()) != needed or min(shape, default=0) < 0:
        cause = "is truncated" if held < needed else "has data past its end"
        raise InputError(f"{path}: {name} {cause}: {held:,} bytes for shape {list(shape)}")

    def read() -> Tensor:
        with _reading(path, "a NumPy"), reopen() as file:
            return from_numpy(npy.read_array(file, allow_pickle=False))

    return Entry(name, shape, read, from_numpy=True)


def npy_entries(path: Path, _: Notes) -> Entries:
    with _reading(path, "a .npy"), path.open("rb") as file:
        size = path.stat().st_size
        return {path.stem: _array_entry(path, path.stem, file, size, lambda: path.open("rb"))}


@contextmanager
def _member(path: Path, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        yield file


def npz_entries(path: Path, notes: Notes) -> Entries:
    entries = {}
    with _reading(path, "a .npz"), zipfile.ZipFile(path) as archive:
        for name, count in Counter(archive.namelist()).most_common(1):
            if count > 1:
                raise InputError(f"{path}: {name} appears twice")
        for member in archive.infolist():
            if (name := member.filename.removesuffix(".npy")) == member.filename:
                raise InputError(f"{path}: not a .npz file, since it holds {name!r}")
            with archive.open(member) as file:
                if name == METADATA:
                    check_limit(path, member.file_size, "bytes of JSON")
                    notes.read(path, npy.read_array(file, allow_pickle=False))
                else:
                    reopen = partial(_member, path, member)
                    entries[name] = _array_entry(path, name, file, member.file_size, reopen)
    return entries


def load_torch(path: Path) -> Any:
    """Tensors and plain containers only, mapped rather than read."""
    with _reading(path, "a torch"):
        if zipped := zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(member.compress_type for member in archive.infolist()):
                    raise InputError(f"{path}: is compressed, so torch.save did not write it")
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
        except pickle.UnpicklingError as error:
            if not (needed := re.search(r"GLOBAL (\S+)", str(error))):
                raise
            raise InputError(
                f"{path}: holds a pickled {needed[1]}, and loading that could run code; "
                "save only tensors, lists and dicts"
            ) from error


def torch_entries(path: Path, notes: Notes) -> Entries:
    saved = load_torch(path)
    saved = dict(saved) if isinstance(saved, Mapping) else {path.stem: saved}
    notes.read(path, saved.pop(METADATA, {}))
    return mapping_entries(saved)


def raw_entries(path: Path, _: Notes) -> Entries:
    with _reading(path, "a raw"):
        return {path.stem: raw_entry(path)}


READERS: dict[str, Callable[[Path, Notes], Entries]] = {
    ".safetensors": safetensors_entries,
    ".npz": npz_entries,
    ".npy": npy_entries,
    ".pt": torch_entries,
    ".pth": torch_entries,
    kl_base.SUFFIX: kl_base.kl_base_entries,
    **dict.fromkeys(RAW_DTYPES, raw_entries),
}


def file_entries(path: Path, notes: Notes) -> Entries:
    with _reading(path, "a dump"), path.open("rb") as file:
        head = file.read(64)
    if head.startswith(UNFINISHED.encode()):
        raise InputError(f"{path}: {UNFINISHED}")
    if head.startswith(kl_base.MAGIC):  # llama.cpp's users give it any suffix
        return kl_base.kl_base_entries(path, notes)
    if path.suffix.lower() in REPLY_SUFFIXES and not head.startswith(TRACE_HEADER, 8):
        return reply_entries(path, notes)
    # Version 0.1.0 wrote its traces as safetensors whatever their suffix.
    reader = None if head.startswith(TRACE_HEADER, 8) else READERS.get(path.suffix.lower())
    return (reader or safetensors_entries)(path, notes)
