"""The shape of one run of a serving engine, and the seeded workload that has it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kimi_ref.backends.base import Capabilities
from kimi_ref.backends.checking.shapes import Grid, Shape
from kimi_ref.backends.serving.jobs import placed_images
from kimi_ref.backends.serving.workload import Job, Workload
from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.limits import check_limit

ALONE = 1000  # a delay that outlasts the earlier requests, whose cache slots are then reused


@dataclass(frozen=True, kw_only=True)
class Request:
    tokens: int = 1  # of text that is its own
    shared: int = 0  # tokens before those, from the prefix that all requests have in common
    grids: tuple[Grid, ...] = ()
    steps: int = 0  # tokens that it decodes through the cache
    delay: int = 0  # passes after the request before it; it joins sooner if the engine falls idle

    def __post_init__(self) -> None:
        object.__setattr__(self, "grids", tuple(map(tuple, self.grids)))
        if self.tokens < 1 or min(self.shared, self.steps, self.delay) < 0:
            raise InputError(f"{self!r}: tokens must be positive, and no size negative")

    def __str__(self) -> str:
        when = "later, " if self.delay >= ALONE else f"after {self.delay} more, " * bool(self.delay)
        shared = f"{self.shared} shared + " * bool(self.shared)
        own = Shape(tokens=self.tokens, grids=self.grids)
        return f"{when}{shared}{own}" + f", decoding {self.steps}" * bool(self.steps)


@dataclass(frozen=True, kw_only=True)
class Traffic:
    requests: tuple[Request, ...] = (Request(),)
    chunk: int = 0  # the most tokens in one pass; 0 for no limit
    drafts: int = 0  # the most tokens that n-gram speculation proposes at a time
    kept: int = 0  # of each draft, the tokens that the answer agrees with
    seed: int = 0
    shared_grids: tuple[Grid, ...] = ()  # pictures that come first in each request that shares
    cramped: bool = False  # the cache runs out of pages once the last request has started

    def __post_init__(self) -> None:
        object.__setattr__(self, "requests", tuple(self.requests))
        object.__setattr__(self, "shared_grids", tuple(map(tuple, self.shared_grids)))
        if not self.requests or self.chunk < 0 or not 0 <= self.kept <= self.drafts:
            raise InputError(f"{self!r}: needs a request, and no more tokens kept than drafted")
        check_limit("tokens", sum(r.shared + r.tokens + r.steps for r in self.requests), "tokens")

    def __str__(self) -> str:
        parts = [*map(str, self.requests)]
        parts += [f"passes of at most {self.chunk}"] * bool(self.chunk)
        parts += [f"drafts of {self.drafts} with {self.kept} kept"] * bool(self.drafts)
        parts += ["a picture in the shared prefix"] * bool(self.shared_grids)
        parts += ["a full cache"] * self.cramped
        return "; ".join(parts)

    def length(self, config: Config) -> int:
        """Of all requests together."""
        return sum(len(job.ids) - 1 for job in self._workload(config).jobs)

    def inputs(self, config: Config) -> dict[str, Tensor]:
        return self._workload(config).tensors()

    def _workload(self, config: Config) -> Workload:
        jobs = (self._job(config, n, request) for n, request in enumerate(self.requests))
        return Workload(tuple(jobs), self.chunk, self.drafts, self.cramped)

    def _job(self, config: Config, n: int, request: Request) -> Job:
        def text(count: int, stream: int) -> list[int]:
            shape = Shape(tokens=count + 1, seed=self.seed + stream)
            return shape.inputs(config)["input_ids"][0, :count].tolist()

        own = Shape(tokens=request.tokens, grids=request.grids, seed=self.seed + 2 * n + 1)
        drawn, images = own.inputs(config), []
        prompt = text(request.shared, 0) + drawn["input_ids"][0].tolist()
        if request.shared and self.shared_grids:
            common = Shape(grids=self.shared_grids, seed=self.seed).inputs(config)
            prompt = common.pop("input_ids")[0].tolist() + prompt
            drawn = {n: torch.cat([x, drawn[n]]) if n in drawn else x for n, x in common.items()}
        answer = text(request.steps + 1, 2 * n + 2)
        if self.drafts:
            # Quotes from the prompt: each calls up a draft, and then leaves it by skipping a word.
            # No draft may run into an image: a trace cannot tell that from a real placeholder.
            media = [at for at, token in enumerate(prompt) if token == config.media_token_id]
            start = max(media, default=-1) + 1
            words = [token for token in prompt[start:] if token not in prompt[:start]] or answer
            quotes = (divmod(at, self.kept + 1) for at in range(len(answer)))
            answer = [words[(quote * (self.kept + 2) + at) % len(words)] for quote, at in quotes]
        if "grid_thws" in drawn:
            images = placed_images(config, prompt, drawn["pixel_values"], drawn["grid_thws"])
        return Job(prompt, answer, request.delay, tuple(images))

    def within(self, able: Capabilities, config: Config) -> "Traffic":
        """The nearest traffic that a backend claims to take."""
        requests = (
            replace(r, grids=Shape(grids=r.grids).within(able, config).grids) for r in self.requests
        )
        drafts, kept = (self.drafts, self.kept) if able.drafts else (0, 0)
        shared = Shape(grids=self.shared_grids).within(able, config).grids
        return replace(
            self, requests=tuple(requests), drafts=drafts, kept=kept, shared_grids=shared
        )
