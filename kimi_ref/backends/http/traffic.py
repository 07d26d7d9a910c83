"""The requests that `check` sends a server, and their replies as one dump."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kimi_ref.backends.http.client import Refusal
from kimi_ref.backends.http.dialects import Completions
from kimi_ref.errors import InputError
from kimi_ref.media import preprocess
from kimi_ref.model import Kimi
from kimi_ref.parity.dumps.replies import Exchange, traffic_of
from kimi_ref.parity.probes.idle import KERNEL_CHUNK
from kimi_ref.parity.probes.named import Drawing
from kimi_ref.progress import progress
from kimi_ref.vision.geometry import token_counts

AT_ONCE = 4  # requests
PROMPTS = (3, 37, KERNEL_CHUNK + 3, 2 * KERNEL_CHUNK + 5)
LONG = 400  # tokens, which with its answer still fit a context of 512
SHARED = 2 * KERNEL_CHUNK  # whole pages and chunks, or an engine would cache nothing
DECODED = 32  # tokens for each request
LONE_PREFILLS = 96  # where a server scores no prompt, each of these takes a request

Job = Callable[[], Exchange]


def _answers(jobs: Sequence[Job], what: str) -> list[Exchange]:
    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        return list(progress(pool.map(lambda job: job(), jobs), what, len(jobs)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _score_prompt(server: Completions, exchange: Exchange) -> None:
    """The first generated token's scores come from prefill, so ask for one after some prefixes."""
    prompt = exchange.prompt
    lengths = torch.linspace(1, len(prompt), LONE_PREFILLS).long().unique().tolist()
    for found in _answers(
        [partial(server.ask, prompt[:n], 1, 0, True) for n in lengths], "prefill"
    ):
        exchange.top |= found.top


def _until(exchange: Exchange, stop: set[int | None]) -> Exchange:
    """A generated placeholder would read as a picture's, so the request ends before it is fed."""
    ends = [n for n, token in enumerate(exchange.answer) if token in stop]
    return replace(exchange, answer=exchange.answer[: min(ends, default=len(exchange.answer)) + 1])


class Asking:
    def __init__(self, model: Kimi, server: Completions, seed: int) -> None:
        self.model, self.server, self.draw = model, server, Drawing(model.config, seed)
        self.seed, self.notes = seed % 2**30, list[str]()
        self.media: dict[str, Tensor] = {}

    def _job(self, prompt: list[int], whole: bool) -> Job:
        self.seed += 1
        return partial(self.server.ask, prompt, DECODED, self.seed, whole)

    def _with_pictures(self) -> list[Exchange]:
        config, draw = self.model.config, self.draw
        assert config.vision
        side, found, pixels = 2 * config.vision.patch_size, [], []
        try:
            for n in (2, 3):
                pixels.append(preprocess([image := draw.picture(n * side, 2 * side)], self.model))
                (count,) = token_counts(pixels[-1]["grid_thws"], config.vision)
                before, after = draw.prompt(3).tolist(), draw.tokens(4).tolist()
                sent, ran = (
                    [*before, *[config.media_token_id or 0] * k, *after] for k in (1, count)
                )
                found.append(self.server.with_images(sent, ran, [image], DECODED, self.seed + n))
        except Refusal as refusal:
            self.notes.append(f"no pictures were judged: {refusal}")
            return []
        self.media = {name: torch.cat([x[name] for x in pixels]) for name in pixels[0]}
        return found

    def dump(self, prompts: Sequence[list[int]] = ()) -> dict[str, Tensor]:
        """`prompts` are the user's own, in place of drawn ones."""
        config, draw, server = self.model.config, self.draw, self.server
        server.settle(draw.prompt(2).tolist())
        first = list(prompts) or [draw.prompt(n).tolist() for n in (LONG, *PROMPTS)]
        found = _answers([self._job(prompt, whole=True) for prompt in first], "asking")
        if not server.scores_prompts:
            _score_prompt(server, found[0])
        # A server that scores a prompt does not read its cache, so these ask for no such scores.
        later = [first[0][:SHARED] + draw.tokens(n).tolist() for n in (1, 5, 20)]
        found += _answers([self._job(prompt, whole=False) for prompt in later], "sharing a prefix")
        if config.vision and (pictured := self._with_pictures()):
            special = {config.media_token_id, config.pad_token_id}
            found = [_until(exchange, special) for exchange in (*found, *pictured)]
        if short := next((x for x in found if not x.answer), None):
            raise InputError(
                f"{server.client.address}: no answer to a prompt of {len(short.prompt)}"
            )
        counts = [x.cached for x in found if x.cached is not None]
        self.notes.append(
            f"{len(found)} requests, {AT_ONCE} at a time; generated tokens: "
            f"{sum(len(x.answer) for x in found):,}; tokens from the prefix cache: "
            + (f"{sum(counts):,}" if counts else "the server does not say")
        )
        placeholder = [config.media_token_id or 0] if self.media else []
        return traffic_of(found, placeholder) | self.media
