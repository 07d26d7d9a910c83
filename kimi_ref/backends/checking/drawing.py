"""Which shapes to try: a standard set, then Hypothesis' draws, then ever smaller ones."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import hypothesis
from hypothesis import strategies as st

from kimi_ref.backends.base import Capabilities
from kimi_ref.backends.checking import drawing_traffic
from kimi_ref.backends.checking.shapes import Grid, Shape
from kimi_ref.backends.checking.traffic import Traffic
from kimi_ref.config import Config, VisionConfig
from kimi_ref.parity.probes.combined import probing_inputs
from kimi_ref.parity.probes.idle import KERNEL_CHUNK, rotates
from kimi_ref.weights.config.write import context_length

# Caches and position tables up to these sizes are also tried exactly full.
FILLED_TOKENS, FILLED_PATCHES = 512, 4096

Sized = TypeVar("Sized", bound=Shape | Traffic)


def standard_shapes(config: Config, able: Capabilities, seed: int = 0) -> list[Shape]:
    """They reach every mechanism, and differ in every size: whichever was traced, others run."""
    probing = probing_inputs(config)
    long = probing["input_ids"].shape[1]
    small = pair = turned = native = mixed = tuple[Grid, ...]()
    if vision := config.vision:
        (a, b), (h, w) = vision.merge_size, vision.table_size
        small, pair = ((1, 2 * a, 3 * b),), ((1, 2 * a, 2 * b), (1, 2 * a, 4 * b))
        turned = (*small, (1, 3 * a, 2 * b))
        native = ((1, h, w),) if h % a == w % b == 0 and h * w <= FILLED_PATCHES else ()
        mixed = tuple(map(tuple, probing["grid_thws"].tolist()))
    wanted = [
        Shape(),
        Shape(tokens=7, grids=small, steps=(1, 1)),
        Shape(tokens=9, grids=native, batch=3, padding=4, pad_right=True),
        Shape(tokens=2 * KERNEL_CHUNK + 3, grids=pair, steps=(5, 1)),
        Shape(tokens=long, grids=mixed, batch=2, padding=long // 3, steps=(1, 1, 1)),
    ]
    if turned:
        wanted.append(Shape(tokens=3, grids=turned))
    if config.text.kda_layers:
        wanted.append(Shape(tokens=KERNEL_CHUNK + 8, repeated=True))
    if able.positions and rotates(config.text):  # `within` brings the stride down to what fits
        wanted.append(Shape(tokens=KERNEL_CHUNK, steps=(1,), stride=context_length(config.text)))
    if able.packing:
        wanted.append(Shape(tokens=19, batch=3, padding=18, packed=True))
    if able.max_tokens and able.max_tokens <= FILLED_TOKENS:
        wanted.append(Shape(tokens=able.max_tokens, steps=(1,)))
    return list(dict.fromkeys(replace(s, seed=seed).within(able, config) for s in wanted))


def training_shapes(config: Config, able: Capabilities, seed: int = 0) -> list[Shape]:
    """Trainers change kernels at 64 tokens, and pack or pad their batches."""
    a, b = config.vision.merge_size if config.vision else (0, 0)
    grids = ((1, 2 * a, 3 * b), (2, 2 * a, 2 * b)) if config.vision else ()
    wanted = [
        Shape(tokens=KERNEL_CHUNK),
        Shape(tokens=KERNEL_CHUNK + 9),
        Shape(tokens=12, grids=grids, batch=2, padding=5, pad_right=True),
        Shape(tokens=12, batch=2, padding=5),
        *[Shape(tokens=13, batch=3, padding=9, packed=True)] * able.packing,
    ]
    return list(dict.fromkeys(replace(s, seed=seed).within(able, config) for s in wanted))


def _grids(vision: VisionConfig) -> st.SearchStrategy[Grid]:
    a, b = vision.merge_size
    frames = st.just(1) | st.integers(1, vision.max_frames)
    return st.tuples(frames, *(st.sampled_from(range(n, 6 * n, n)) for n in (a, b)))


def shapes(config: Config, able: Capabilities) -> st.SearchStrategy[Shape]:
    edges = [size + n for size in (16, 32, KERNEL_CHUNK, 2 * KERNEL_CHUNK) for n in (-1, 0, 1)]
    lengths = st.integers(1, 12) | st.sampled_from(edges) | st.integers(1, 100)
    least = 0 if able.text else 1
    items = st.lists(_grids(config.vision), min_size=least, max_size=3) if config.vision else None
    strides = st.just(1) | st.integers(2, max(2, context_length(config.text) // 16))
    drawn = lengths.flatmap(
        lambda tokens: st.builds(
            Shape,
            tokens=st.just(tokens),
            grids=st.just(()) if items is None else items,
            batch=st.integers(1, 3),
            padding=st.integers(0, tokens - 1),
            pad_right=st.booleans(),
            steps=st.lists(st.just(1) | st.integers(1, 9), max_size=3),
            seed=st.integers(0, 2**16),
            stride=strides if able.positions else st.just(1),
            repeated=st.sampled_from([False, False, False, True]),
        )
    )
    if able.packing:
        drawn |= drawn.map(lambda shape: replace(shape, steps=(), packed=True))
    return drawn.map(lambda shape: shape.within(able, config))


def drawn_shapes(
    config: Config, able: Capabilities, count: int, seed: int
) -> list[Shape | Traffic]:
    """Spread over many draws, since Hypothesis starts small and repeats itself."""
    drawn: dict[str, Shape | Traffic] = {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=4 * count + 8,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given((drawing_traffic.traffics if able.traffic else shapes)(config, able))
    def collect(shape: Shape | Traffic) -> None:
        drawn.setdefault(str(shape), shape)

    if not count:
        return []
    collect()
    return list(drawn.values())[:: -max(1, len(drawn) // count)][:count]


def _without_one(shape: Shape) -> Iterator[Shape]:
    """The shape with one feature or item fewer."""
    if shape.tokens:
        yield replace(shape, grids=(), stray_pad=False)
    yield replace(shape, stray_pad=False)
    yield replace(shape, stride=1)
    yield replace(shape, repeated=False)
    yield replace(shape, steps=())
    yield replace(shape, tokens=shape.tokens + sum(shape.steps), steps=())
    yield replace(shape, batch=1, padding=0, pad_right=False, packed=False)
    yield replace(shape, padding=0, pad_right=False)
    for n in range(len(shape.grids) if len(shape.grids) > 1 else 0):
        yield replace(shape, grids=shape.grids[:n] + shape.grids[n + 1 :])
    for n in range(len(shape.steps)):
        yield replace(shape, steps=shape.steps[:n] + shape.steps[n + 1 :])


def _sizes(shape: Shape, config: Config) -> list[tuple[int, Callable[[int], Shape]]]:
    """Each size that may fall as far as 1, with the way to set it."""

    def tokens(count: int) -> Shape:
        padding = min(shape.padding, count - 1)
        pad_right = shape.pad_right and padding > 0
        return replace(shape, tokens=count, padding=padding, pad_right=pad_right)

    def step(n: int, count: int) -> Shape:
        return replace(shape, steps=(*shape.steps[:n], count, *shape.steps[n + 1 :]))

    def side(n: int, axis: int, count: int) -> Shape:
        grids = [list(grid) for grid in shape.grids]
        grids[n][axis] = count * units[axis]
        return replace(shape, grids=grids)  # type: ignore[arg-type]

    units = (1, *config.vision.merge_size) if config.vision else ()
    return [
        (shape.tokens, tokens),
        (shape.padding, lambda count: replace(shape, padding=count)),
        (shape.stride, lambda count: replace(shape, stride=count)),
        (shape.batch - 1, lambda count: replace(shape, batch=count + 1)),
        *((count, partial(step, n)) for n, count in enumerate(shape.steps)),
        *(
            (size // units[axis], partial(side, n, axis))
            for n, grid in enumerate(shape.grids)
            for axis, size in enumerate(grid)
        ),
    ]


def smallest(shape: Sized, fails: Callable[[Sized], bool], config: Config) -> Sized:
    """Drop features and bisect sizes until nothing more can go.

    Hypothesis shrinks only what it drew itself, and takes hundreds of runs where this takes tens.
    """
    without_one: Callable[[Any], Iterator[Any]] = _without_one
    sizes: Callable[[Any], list[tuple[int, Any]]] = partial(_sizes, config=config)
    if isinstance(shape, Traffic):
        without_one, sizes = drawing_traffic.without_one, drawing_traffic.sizes
    while True:
        before = shape
        while fewer := next((s for s in without_one(shape) if s != shape and fails(s)), None):
            shape = fewer
        for n in range(len(sizes(shape))):
            (failing, resized), passing = sizes(shape)[n], 0
            while failing - passing > 1:
                size = passing + 1 if passing < 2 else (passing + failing) // 2
                if fails(resized(size)):
                    failing, shape = size, resized(size)
                else:
                    passing = size
        if shape == before:
            return shape
