"""What a serving engine is asked to do in one run, down to every token."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor

PREFIX = "workload."  # of the names under which a workload travels among a run's inputs
CRAMPED_PASSES = 3


@dataclass(frozen=True)
class Image:
    pixel_values: Tensor  # [patches, 3, side, side]
    grid: tuple[int, int, int]
    start: int  # of its placeholders in the prompt
    length: int


@dataclass(frozen=True)
class Job:
    """One request. Its answer is dictated, so that the traffic does not depend on round-off."""

    prompt: list[int]  # with one placeholder for each media token
    answer: list[int]  # the last of these is chosen, but never fed back
    delay: int = 0  # passes after the job before it; it joins sooner if the engine falls idle
    images: tuple[Image, ...] = ()

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.answer

    def token_after(self, position: int) -> int:
        """What to sample from the logits at a position. Drafts may run past the end."""
        ids = self.ids
        return ids[min(position + 1, len(ids) - 1)]


@dataclass(frozen=True)
class Workload:
    jobs: tuple[Job, ...]
    chunk: int = 0  # the most tokens in one pass; 0 for no limit
    drafts: int = 0  # the most tokens that n-gram speculation proposes at a time
    cramped: bool = False  # the cache runs out of pages once the last job has started

    def drive(
        self,
        submit: Callable[[int, Job], None],
        step: Callable[[], bool],
        without_free_pages: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """Submit each job in its turn. `step` runs one pass, and says whether work is left."""
        busy = False
        for n, job in enumerate(self.jobs):
            for _ in range(job.delay):
                busy = busy and step()
            submit(n, job)
            busy = True
        if self.cramped and self.jobs[1:] and (busy := step()):
            with without_free_pages():
                busy = all(step() for _ in range(CRAMPED_PASSES))
        while busy and step():
            pass

    def tensors(self) -> dict[str, Tensor]:
        images = [(n, image) for n, job in enumerate(self.jobs) for image in job.images]
        lists = {
            "ids": [token for job in self.jobs for token in job.ids],
            "prompt_lengths": [len(job.prompt) for job in self.jobs],
            "answer_lengths": [len(job.answer) for job in self.jobs],
            "delays": [job.delay for job in self.jobs],
            "chunk": [self.chunk],
            "drafts": [self.drafts],
            **({"cramped": [1]} if self.cramped else {}),
        }
        found = {name: torch.tensor(values) for name, values in lists.items()}
        if images:
            found["pixel_values"] = torch.cat([image.pixel_values for _, image in images])
            found["grids"] = torch.tensor([image.grid for _, image in images])
            found["image_jobs"] = torch.tensor([n for n, _ in images])
            found["image_starts"] = torch.tensor([image.start for _, image in images])
            found["image_lengths"] = torch.tensor([image.length for _, image in images])
        return {PREFIX + name: value for name, value in found.items()}

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Workload:
        """The inverse of `tensors`."""

        def rows(*names: str) -> list[tuple]:
            return list(zip(*(tensors[PREFIX + name].tolist() for name in names), strict=True))

        images = {}
        if PREFIX + "grids" in tensors:
            pixels = tensors[PREFIX + "pixel_values"].split(
                tensors[PREFIX + "grids"].prod(1).tolist()
            )
            placed = rows("image_jobs", "grids", "image_starts", "image_lengths")
            owned = [
                (n, Image(x, tuple(grid), start, length))
                for x, (n, grid, start, length) in zip(pixels, placed, strict=True)
            ]
            images = {n: tuple(i for _, i in own) for n, own in groupby(owned, lambda o: o[0])}
        ids, sizes = tensors[PREFIX + "ids"].tolist(), rows("prompt_lengths", "answer_lengths")
        spans = pairwise(accumulate(map(sum, sizes), initial=0))
        jobs = (
            Job(ids[a : a + prompt], ids[a + prompt : b], delay, images.get(n, ()))
            for n, ((a, b), (prompt, delay)) in enumerate(
                zip(spans, rows("prompt_lengths", "delays"), strict=True)
            )
        )
        ((chunk, drafts),) = rows("chunk", "drafts")
        return cls(tuple(jobs), chunk, drafts, PREFIX + "cramped" in tensors)


def workload_names(inputs: Mapping[str, Tensor]) -> list[str]:
    return [name for name in inputs if name.startswith(PREFIX)]
