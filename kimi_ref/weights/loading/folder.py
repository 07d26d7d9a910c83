"""A checkpoint folder, here or on the hub: its config, and the weights of a part of it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.files import read_json
from kimi_ref.presets import PRESETS
from kimi_ref.weights.config.quantisation import read_quantisation
from kimi_ref.weights.config.read import (
    count_draft_layers,
    is_tied,
    parse_with_defaults,
    release_of,
)
from kimi_ref.weights.formats import Header
from kimi_ref.weights.loading.accounting import is_draft, refuse_problems
from kimi_ref.weights.loading.checkpoint import Checkpoint, list_shards, many_names
from kimi_ref.weights.loading.dialects import Released, respeller
from kimi_ref.weights.loading.hub import Repo, is_repo_id, snapshot_of
from kimi_ref.weights.loading.mlx_layout import from_mlx
from kimi_ref.weights.loading.store import Source, Weights
from kimi_ref.weights.part import Part, is_vision, layer_of


class Folder:
    def __init__(self, path: Path, repo: Repo | None = None) -> None:
        self.path, self.repo = path, repo
        if (path / "adapter_config.json").is_file() and not (path / "config.json").exists():
            raise InputError(f"{path}: holds a LoRA adapter; give its base, and this as --adapter")
        where, document = str(path / "config.json"), read_json(path / "config.json")
        self.release = release_of(document, where).release
        self.config, self.defaults = parse_with_defaults(document, where)
        self.quantisation = read_quantisation(path, document)
        self.draft_layers = count_draft_layers(document, where)
        self.tied = is_tied(document)

    @classmethod
    def find(cls, source: Any) -> "Folder":
        try:
            path = Path(source).expanduser()
            if path.is_dir():
                return cls(snapshot_of(path).absolute())
            if path.is_file():
                raise InputError(f"{path}: a file; name the folder that holds config.json")
            repo = Repo.open(source) if isinstance(source, str) and is_repo_id(source) else None
        except (OSError, TypeError, RuntimeError) as error:
            raise InputError(f"{source}: {error}") from error
        if repo is None:
            raise InputError(
                f"{source}: neither a checkpoint folder nor one of {', '.join(PRESETS)}"
            )
        return cls(repo.snapshot, repo)

    def shards(self, needed: Callable[[str], bool]) -> dict[str, bool]:
        """Every shard, and whether it holds a tensor whose released name is `needed`."""
        respell = respeller(self.config)

        def is_needed(name: str) -> bool:
            return needed(name := respell(name)) and not is_draft(
                name, self.config, self.draft_layers
            )

        return list_shards(self.path, is_needed)

    def weights(self, shards: Mapping[str, bool]) -> Weights:
        """Unchecked. `shards` says which files must be there, and those are fetched."""
        if self.repo:
            self.repo.fetch(shard for shard in shards if shards[shard])
        source = Released(
            from_mlx(Checkpoint(self.path, shards), self.config), self.config, self.tied
        )
        return Weights(str(self.path), self.config, source, self.quantisation, self.draft_layers)

    @many_names()
    def checked_weights(self, part: Part) -> Weights:
        weights = self.weights(self.shards(part.holds))
        refuse_problems(weights, part)
        if self.repo and not part.whole:
            return replace(weights, source=_Widening(self, weights.source))
        return weights


def _region(name: str) -> str | None:
    """The tower or the embedding, which may be needed to make a part's first input."""
    if layer_of(name) is not None:
        return None
    return "vision" if is_vision(name) else "embedding" if ".embed_tokens." in name else None


class _Widening(Mapping[str, Header]):
    """A part of a repo. It fetches the tower or the embedding if they turn out to be used."""

    def __init__(self, folder: Folder, source: Source) -> None:
        self.folder, self.source, self.fetched = folder, source, set[str]()

    @property
    def headers(self) -> Mapping[str, Header]:
        return self

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        return self.source.read(name, rows)

    def __getitem__(self, name: str) -> Header:
        if (region := _region(name)) and region not in self.fetched:
            weights = self.folder.weights(self.folder.shards(lambda n: _region(n) == region))
            refuse_problems(
                weights, Part(only="vision") if region == "vision" else Part(frozenset())
            )
            self.source = weights.source
            self.fetched.add(region)
        return self.source.headers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.source.headers)

    def __len__(self) -> int:
        return len(self.source.headers)
