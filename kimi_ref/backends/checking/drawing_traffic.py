"""Which traffic to try on a serving engine, and the ways to make it smaller.

The sizes are fitted to Triton's interpreter, for which each pass costs seconds.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from hypothesis import strategies as st

from kimi_ref.backends.base import Capabilities
from kimi_ref.backends.checking.traffic import ALONE, Request, Traffic
from kimi_ref.config import Config
from kimi_ref.parity.probes.idle import KERNEL_CHUNK


def standard_traffic(config: Config, able: Capabilities, seed: int = 0) -> list[Traffic]:
    a, b = config.vision.merge_size if config.vision else (1, 1)
    block = max(able.prefix_block, KERNEL_CHUNK)
    # Requests that join and leave, with prompts and an image that are split over passes.
    mixed = (
        Request(tokens=5, steps=2),
        Request(tokens=9, grids=((1, 2 * a, 3 * b), (1, a, b)), steps=1),
        Request(tokens=4, grids=((2, a, 2 * b),), delay=2),
    )
    # A prompt longer than KDA's chunk, whose prefix a later request takes from the cache.
    warm = (
        Request(shared=block, tokens=3),
        Request(shared=block, tokens=2, steps=1, delay=ALONE),
    )
    wanted = [
        Traffic(requests=mixed, chunk=10),
        Traffic(requests=warm, shared_grids=((1, a, 2 * b),)),
    ]
    if able.chunk_unit > 1:
        wanted.append(Traffic(requests=(Request(tokens=able.chunk_unit + 3),), chunk=1))
    if able.drafts:
        wanted.append(Traffic(requests=(Request(tokens=12, steps=6),), drafts=4, kept=2))
    if able.state_page:  # a prefix that fills a page, and ends in the next
        shared = able.state_page + able.prefix_block
        long = (Request(shared=shared, tokens=3), Request(shared=shared, steps=1, delay=1))
        wanted.append(Traffic(requests=long))
    if able.page:  # both need another page at their second step, so one must give way
        filling = Request(tokens=-(-8 // able.page) * able.page - 1, steps=4)
        # An earlier request leaves one page to evict. A long page would cost too much for that.
        earlier = (Request(tokens=able.page), replace(filling, delay=ALONE))
        both = (*earlier, filling) if able.page <= block else (filling, filling)
        wanted.append(Traffic(requests=both, cramped=True))
        if config.text.kda and able.page < able.prefix_block:
            # Only a whole block is kept, and evicting that frees too much for a preemption.
            kept = (Request(tokens=able.prefix_block + 1), earlier[1])
            wanted.append(Traffic(requests=kept, cramped=True))
    return [replace(traffic, seed=seed).within(able, config) for traffic in wanted]


def traffics(config: Config, able: Capabilities) -> st.SearchStrategy[Traffic]:
    a, b = config.vision.merge_size if config.vision else (1, 1)
    grid = st.tuples(st.integers(1, 2), *(st.sampled_from([n, 2 * n, 3 * n]) for n in (a, b)))
    request = st.builds(
        Request,
        tokens=st.integers(1, 12) | st.sampled_from([15, 16, 17]),
        shared=st.just(0) | st.sampled_from([able.prefix_block + n for n in (0, 1, -1)]),
        grids=st.just(()) | st.lists(grid, max_size=2),
        steps=st.integers(0, 4),
        delay=st.sampled_from([0, 1, 2, ALONE]),
    )

    @st.composite
    def traffic(draw: st.DrawFn) -> Traffic:
        first, *others = draw(st.lists(request, min_size=1, max_size=4))
        requests = (replace(first, delay=0), *others)
        total = sum(r.shared + r.tokens for r in requests)
        chunk = draw(st.sampled_from([0, *(total // passes + 1 for passes in (2, 3, 5))]))
        drafts = draw(st.sampled_from([0, 4]))
        kept, seed = draw(st.integers(0, drafts)), draw(st.integers(0, 2**16))
        drawn = Traffic(requests=requests, chunk=chunk, drafts=drafts, kept=kept, seed=seed)
        return drawn.within(able, config)

    return traffic()


def _with_request(traffic: Traffic, n: int, field: str, value: object) -> Traffic:
    changed = replace(traffic.requests[n], **{field: value})  # type: ignore[arg-type]
    return replace(traffic, requests=(*traffic.requests[:n], changed, *traffic.requests[n + 1 :]))


def without_one(traffic: Traffic) -> Iterator[Traffic]:
    """The traffic with one request or feature fewer. The plainest of all comes first."""
    requests = traffic.requests
    yield Traffic(seed=traffic.seed)
    for n in range(len(requests) if len(requests) > 1 else 0):
        first, *others = requests[:n] + requests[n + 1 :]
        yield replace(traffic, requests=(replace(first, delay=0), *others))
    yield replace(traffic, drafts=0, kept=0)
    yield replace(traffic, chunk=0)
    yield replace(traffic, cramped=False)
    yield replace(traffic, shared_grids=())
    yield replace(traffic, requests=tuple(replace(r, shared=0) for r in requests))
    for n, request in enumerate(requests):
        yield _with_request(traffic, n, "steps", 0)
        yield _with_request(traffic, n, "delay", 0)
        for item in range(len(grids := request.grids)):
            yield _with_request(traffic, n, "grids", grids[:item] + grids[item + 1 :])


def sizes(traffic: Traffic) -> list[tuple[int, Callable[[int], Traffic]]]:
    """Each size that may fall as far as 1, with the way to set it.

    A shared prefix counts only in whole cache blocks, and a smaller chunk means more passes, so
    neither is among them.
    """
    return [
        (getattr(request, field), partial(_with_request, traffic, n, field))
        for n, request in enumerate(traffic.requests)
        for field in ("tokens", "steps")
    ]
