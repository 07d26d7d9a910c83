"""Someone else's copy of a model's weights: a folder, a repo id, a file, a mapping or a module."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.files import read_json
from kimi_ref.weights.config.quantisation import read_quantisation
from kimi_ref.weights.config.read import count_draft_layers, is_tied
from kimi_ref.weights.formats import FLOATS, Header
from kimi_ref.weights.formats.identify import Quantisation
from kimi_ref.weights.loading.checkpoint import Checkpoint, list_shards
from kimi_ref.weights.loading.dialects import Released, respeller
from kimi_ref.weights.loading.hub import Repo, is_repo_id, snapshot_of
from kimi_ref.weights.loading.mlx_layout import from_mlx
from kimi_ref.weights.loading.store import Weights
from kimi_ref.weights.part import Part, unwrapped
from kimi_ref.weights.safetensors_io import DTYPE_NAMES


class InMemory:
    """A mapping of tensors or arrays as a source. It is asked again for each use."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.tensors = tensors
        self._keys = {unwrapped(key) if isinstance(key, str) else key: key for key in tensors}
        self.headers: dict[str, Header] = {}
        self._last: tuple[str, Tensor] | None = None  # a lazy mapping decodes on each look-up
        for name in self._keys:
            tensor = self._tensor(name)
            self.headers[name] = Header(
                tuple(tensor.shape), DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
            )

    def _tensor(self, name: str) -> Tensor:
        if not isinstance(name, str):
            raise InputError(f"weights: expected names as keys, got {name!r}")
        if self._last is None or self._last[0] != name:
            value = self.tensors[self._keys[name]]
            try:
                value = value.full_tensor() if hasattr(value, "full_tensor") else value  # FSDP2's
                self._last = name, torch.as_tensor(value).detach().cpu()
            except (TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"weights: {name} is not a tensor with values: {error}") from error
        return self._last[1]

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        tensor = torch.atleast_1d(self._tensor(name))
        return tensor[rows].clone(memory_format=torch.contiguous_format)


def open_foreign(given: Any, config: Config, part: Part) -> tuple[Weights, bool]:
    """The weights, unchecked, and whether they claim to be a whole checkpoint.

    Of their own config, only how they are stored is read. The maths is `config`'s.
    """
    if isinstance(given, nn.Module):
        given = given.state_dict()
    if isinstance(given, Mapping):
        source = Released(from_mlx(InMemory(given), config), config)
        return Weights("weights", config, source), False
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"weights: expected a path or a mapping, got {type(given).__name__}")
    is_remote = isinstance(given, str) and is_repo_id(given) and not given.endswith(".safetensors")
    repo = Repo.open(str(given)) if is_remote else None
    path, respell = repo.snapshot if repo else Path(given).expanduser(), respeller(config)
    if is_folder := os.path.isdir(path):  # noqa: PTH112
        folder = snapshot_of(path).absolute()
        shards = list_shards(folder, lambda name: part.holds(respell(name)))
    else:
        folder, shards = path.absolute().parent, {path.name: True}
    if repo:
        repo.fetch(shard for shard in shards if shards[shard])
    checkpoint, stated = Checkpoint(folder, shards), folder / "config.json"
    # A file of plain floats may lie beside any config.
    described = is_folder or any(h.dtype not in FLOATS for h in checkpoint.headers.values())
    document = read_json(stated) if described and stated.exists() else {}
    quantisation = read_quantisation(folder, document) if described else Quantisation()
    source = Released(from_mlx(checkpoint, config), config, is_tied(document))
    drafts = count_draft_layers(document, str(stated))
    return Weights(str(path), config, source, quantisation, drafts), is_folder and bool(document)
