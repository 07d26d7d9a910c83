"""The interface behind which every backend runs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from kimi_ref.backends.deviation import Deviation
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi

TAKEN = ("input_ids", "pixel_values", "grid_thws", "attention_mask", "step_lengths")


def refuse_other_inputs(backend: str, inputs: Mapping[str, Tensor], *also: str) -> None:
    """A built-in backend takes the inputs in `TAKEN`, and those that it names in `also`."""
    taken = (*TAKEN, *also)
    if unknown := [name for name in inputs if name not in taken]:
        raise InputError(f"{backend}: cannot run with {unknown[0]}, only {', '.join(taken)}")


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The inputs that a backend claims to take. Inputs are drawn within these."""

    text: bool = True  # false for a tower on its own
    images: bool = False
    clips: bool = False
    batches: bool = False
    padding: bool = False
    steps: bool = False  # prefill, then decode
    chunks: bool = False  # steps of several tokens after the first
    max_tokens: int | None = None  # after media is inserted
    max_patches: int | None = None
    positions: bool = False  # takes `position_ids`
    packing: bool = False  # takes sequences packed into one row, with `cu_seqlens`
    gradients: bool = False  # given `labels`, it runs a training step and returns its gradients
    traffic: bool = False  # serves requests, and is given `Traffic` in place of shapes
    drafts: bool = False  # has n-gram speculation
    prefix_block: int = 64  # the shortest prefix that it takes from its cache
    page: int = 0  # the tokens in a page of its cache, if it can be left short of pages
    chunk_unit: int = 1  # it cuts a prompt only at multiples of this, and rounds a limit up to one
    state_page: int = 0  # tokens after which KDA's state moves to another page, if it does


@dataclass(frozen=True, kw_only=True)
class Options:
    precision: str | None = None  # to run in, where the backend can choose
    names: Mapping[str, str] = field(default_factory=dict)  # a foreign graph's name -> ours
    corrections: tuple[str, ...] = ()  # the deviations that the backend is to repair
    gradients: bool = False  # it will be asked for training steps
    # Only for a backend that is `remote`:
    python: str | None = None  # the interpreter of the engine's environment, if not ours
    ranks: int = 1  # tensor-parallel
    page_size: int | None = None  # of its cache, in tokens, if not the engine's own choice
    time_limit: float | None = None  # in seconds, for loading and for each run


class Backend(ABC):
    """Importing a backend's module must not import the backend's own package."""

    name: ClassVar[str]
    packages: ClassVar[tuple[str, ...]]  # distributions it needs; the first gives its version
    extra: ClassVar[str | None] = None  # of kimi-ref, if not the one named after a built-in backend
    suffixes: ClassVar[tuple[str, ...]] = ()  # of the artifact files that it runs
    releases: ClassVar[tuple[str, ...]] = ()  # that it implements; empty for any
    deviations: ClassVar[tuple[Deviation, ...]] = ()
    remote: ClassVar[bool] = False  # runs in a process of its own, maybe in another environment
    serves: ClassVar[bool] = False  # is a serving engine, which lays its requests out itself

    capabilities: Capabilities
    # Passed on to `diff`: what the backend does on purpose. Never a tolerance.
    precision: str | Mapping[str, str] | None = None
    declare: tuple[str, ...] = ()

    def __init__(
        self, model: Kimi, artifact: Path | None = None, options: Options | None = None
    ) -> None:
        """`model` is the golden model. Without an artifact, the backend gets its weights."""
        self.model, self.artifact, self.options = model, artifact, options or Options()

    def load(self) -> None:  # noqa: B027
        """Called before inputs are drawn, for `capabilities` that only the loaded model shows."""

    def fitted(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The nearest inputs that it can run. The golden model is then given those too."""
        return dict(inputs)

    @abstractmethod
    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Run on a trace's inputs, and return the taps under the golden model's names.

        Placeholders arrive already repeated. With `step_lengths`, run those steps through the
        backend's cache and join the taps along the tokens. If only some tokens have logits,
        return `logit_positions` too.
        """

    def weights(self) -> Mapping[str, Tensor] | Path | None:
        """The artifact's own weights by their released names, or a checkpoint that holds them."""
        return None

    def version(self) -> str | None:
        """Only where it is not that of the first of `packages` in this environment."""
        return None

    def stand_ins(self) -> Iterable[str]:
        """The backend's ops that other code replaced in the runs so far."""
        return ()

    def notes(self) -> Iterable[str]:
        """What a reader of the verdict should know about the runs so far."""
        return ()

    def close(self) -> None:  # noqa: B027
        """Release processes and files. `check` closes the backends that it opens."""

    @classmethod
    def write_checkpoint(cls, model: Kimi, folder: Path) -> None:
        """Write the model's weights into a new folder, in the dialect that this backend loads."""
        raise InputError(f"{cls.name}: has no checkpoint dialect; use `kimi-ref export`")
