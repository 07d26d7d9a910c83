"""Decoded weights by their released names, whatever holds them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.weights.formats import (
    Blocking,
    Header,
    decode_fp8,
    decode_int4,
    decode_mxfp4,
    stored_kind,
)
from kimi_ref.weights.names import weight_shape


class Source(Protocol):
    """Tensors as they are stored."""

    @property
    def headers(self) -> Mapping[str, Header]: ...

    def read(self, name: str, rows: slice = ...) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Weights:
    where: str  # names the source in errors
    config: Config
    source: Source
    blocking: Blocking = field(default_factory=Blocking)

    def __deepcopy__(self, memo: object) -> "Weights":
        return self

    def read(
        self, name: str, dtype: torch.dtype = torch.float64, rows: slice = slice(None)
    ) -> Tensor:
        try:
            return self._decode(name, dtype, rows)
        except InputError as error:
            raise InputError(f"{self.where}: {name}: {error}") from error

    def _decode(self, name: str, dtype: torch.dtype, rows: slice) -> Tensor:
        read, shape = self.source.read, weight_shape(name, self.config)
        kind = stored_kind(name, self.source.headers)
        if kind == "fp8":
            (first, last, _), side = rows.indices(shape[0]), self.blocking.block[0]
            scale = read(f"{name}_scale_inv")[torch.arange(first, last) // side]
            return decode_fp8(read(name, rows), scale, dtype, (1, self.blocking.block[1]))
        if kind:
            if shape[1] % self.blocking.group:
                raise InputError(f"{shape[1]} columns do not fill groups of {self.blocking.group}")
            if kind == "int4" and (stated := read(f"{name}_shape").tolist()) != list(shape):
                raise InputError(f"weight_shape says {stated}, but the config says {list(shape)}")
            decode = decode_mxfp4 if kind == "mxfp4" else decode_int4
            try:
                return decode(read(f"{name}_packed", rows), read(f"{name}_scale", rows), dtype)
            except InputError as error:
                raise InputError(f"{error} (in {name}_scale)") from error
        if name not in self.source.headers:
            raise InputError("this part needs it, but the shard that holds it is absent")
        if name.endswith("A_log"):
            stored = read(name).flatten()
            if stored[shape[0] :].any():
                raise InputError(f"the padding after its {shape[0]} heads is not zero")
            return stored[: shape[0]][rows].to(dtype)
        return read(name, rows).to(dtype)
