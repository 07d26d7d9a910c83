"""The mechanisms that a run's inputs leave idle, so that no verdict on it can cover them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from kimi_ref.config import Config, TextConfig, VisionConfig
from kimi_ref.parity.taps.forest import Forest
from kimi_ref.parity.taps.inputs import Case
from kimi_ref.text.layout import Layout
from kimi_ref.text.rope import rope_frequencies
from kimi_ref.weights.config.write import context_length

KERNEL_CHUNK = 64  # the chunk of fla's KDA kernels, and of most ports
NEVER_CHOSEN = "of the experts (never chosen)"  # follows their share

Component = Literal["tower", "KDA", "MLA", "indexer"]


@dataclass(frozen=True)
class Mechanism:
    name: str
    lack: str  # what is missing from inputs that leave it idle
    components: tuple[Component, ...]  # those of the model's that it runs in
    probe: str  # one that reaches it
    reached: Callable[[Case], bool]

    @property
    def idle(self) -> str:
        """How a report says that it was left idle."""
        return f"{self.name} ({self.lack})"


def yarn_reach(config: TextConfig) -> int:
    """The distance over which YaRN changes some pair's angle by half a radian; 0 without YaRN."""
    if not (rope := config.mla.rope) or not rope.yarn or not config.mla.rope_dim:
        return 0
    scaled, plain = (
        rope_frequencies(config.mla.rope_dim, r) for r in (rope, replace(rope, yarn=None))
    )
    shift = float((plain - scaled).abs().max())
    return math.ceil(0.5 / shift) if shift else 0


def rotates(text: TextConfig) -> bool:
    """Whether positions enter the maths at all."""
    return bool(text.mla.rope and text.mla.rope_dim) and len(text.kda_layers) < text.layers


def _layout(case: Case) -> Layout:
    assert case.layout
    return case.layout


def _sequences(case: Case) -> list[torch.Tensor]:
    """The positions of each sequence's tokens."""
    layout = _layout(case)
    if forest := case.forest:  # a request's last path, with the prefix that it took
        return [layout.positions.new_tensor(range(forest.depths[n] + 1)) for n in forest.last_rows]
    rows = zip(layout.positions, layout.sequences, strict=True)
    return [row[owner == n] for row, owner in rows for n in owner.unique() if n >= 0]


def _longest(case: Case) -> int:
    return max(map(len, _sequences(case)))


def _span(case: Case) -> int:
    """The largest distance between two tokens that see each other, which is all that RoPE sees."""
    return max(int(positions.max() - positions.min()) for positions in _sequences(case))


def _longest_repeat(case: Case, media_token_id: int | None) -> int:
    if (ids := case.inputs.get("input_ids")) is None:
        return 0
    real = case.inputs.get("attention_mask", torch.ones_like(ids)).bool()
    runs = (
        row[kept].unique_consecutive(return_counts=True)
        for row, kept in zip(ids, real, strict=True)
    )
    return max(
        max(counts[tokens != (media_token_id or -1)].tolist(), default=0) for tokens, counts in runs
    )


TOWER = Mechanism("the vision tower", "no media", ("tower",), "image", lambda c: bool(c.grids))


def _tower_mechanisms(vision: VisionConfig) -> Iterator[Mechanism]:
    def tower(name: str, lack: str, probe: str, reached: Callable[[Case], bool]) -> Mechanism:
        return Mechanism(name, lack, ("tower",), probe, reached)

    yield TOWER
    yield tower(
        "position-table resampling",
        "only the table's own grid",
        "images",
        lambda case: any((h, w) != vision.table_size for _, h, w in case.grids),
    )
    yield tower(
        "rows against columns",
        "only square grids",
        "images",
        lambda case: any(h != w for _, h, w in case.grids),
    )
    if vision.max_frames > 1:
        yield tower(
            "time embedding and frame pooling",
            "no clip",
            "clip",
            lambda case: any(t > 1 for t, _, _ in case.grids),
        )
    yield tower(
        "item boundaries",
        "no two items of different sizes",
        "images",
        lambda case: len(set(map(math.prod, case.grids))) > 1,
    )


def _length_mechanisms(config: Config) -> Iterator[Mechanism]:
    """Those that need enough tokens, or enough distance between them."""
    text = config.text
    yield Mechanism(
        "attention between tokens", "one token", ("KDA", "MLA"), "plain", lambda c: _longest(c) > 1
    )
    if text.kda_layers:
        yield Mechanism(
            "KDA's state across chunks",
            f"no more than {KERNEL_CHUNK} tokens",
            ("KDA",),
            "plain",
            lambda case: _longest(case) > KERNEL_CHUNK,
        )
        yield Mechanism(
            "KDA on parallel keys",
            f"no token repeated {KERNEL_CHUNK} times in a row",
            ("KDA",),
            "repeated-token",
            lambda case: _longest_repeat(case, config.media_token_id) >= KERNEL_CHUNK,
        )
    if text.indexer and text.sparse_layers:
        top_k = text.indexer.top_k
        yield Mechanism(
            "key selection",
            f"no more than {top_k} tokens",
            ("indexer",),
            "long",
            lambda case: _longest(case) > top_k,
        )
    if not rotates(text):
        return
    if reach := yarn_reach(text):
        yield Mechanism(
            "YaRN's frequencies",
            f"no more than {reach} positions",
            ("MLA",),
            "long",
            lambda case: _span(case) >= reach,
        )
    far = context_length(text) // 4
    yield Mechanism(
        "RoPE at long range",
        f"no two tokens {far:,} positions apart",
        ("MLA",),
        "far-positions",
        lambda case: _span(case) >= far,
    )


def _serving_mechanisms() -> Iterator[Mechanism]:
    """Those that follow from how the tokens are fed."""

    def later_steps(case: Case) -> list[int]:
        forest, later = case.forest, case.steps[1:]
        later = [rows for rows in forest.segments if forest.depths[rows.start]] if forest else later
        return [step.stop - step.start for step in later]

    def packed(case: Case) -> bool:
        if forest := case.forest:
            return any(len(set(forest.requests[rows])) > 1 for rows in case.steps)
        return _layout(case).cu_seqlens is not None and len(_sequences(case)) > 1

    def padded(case: Case) -> bool:
        return case.has("padding") or case.has("traffic")  # serving engines do not pad

    rows: list[tuple[str, str, str, Callable[[Case], bool]]] = [
        ("the cache", "no decode steps", "decode", lambda case: 1 in later_steps(case)),
        (
            "prefill in pieces",
            "no later step of several tokens",
            "chunked-prefill",
            lambda case: max(later_steps(case), default=0) > 1,
        ),
        ("batching", "one sequence", "batch", lambda case: len(_sequences(case)) > 1),
        ("padding", "no masked token", "left-padding", padded),
        ("packing", "no row of several sequences", "packed", packed),
    ]
    for name, lack, probe, reached in rows:
        yield Mechanism(name, lack, ("KDA", "MLA"), probe, reached)


def _idle_in_traffic(forest: Forest) -> Iterator[str]:
    """Only a serving engine has these, so no other run is asked for them."""
    starts = [rows.start for rows in forest.segments]
    if not any(map(forest.takes_a_prefix, starts)):
        yield "the prefix cache (no request took another's prefix)"
    if not any(map(forest.rolls_back, starts)):
        yield "speculation (no rejected draft)"


def mechanisms(config: Config) -> list[Mechanism]:
    """Those of a model that only some inputs reach."""
    tower = _tower_mechanisms(config.vision) if config.vision else ()
    return [*tower, *_length_mechanisms(config), *_serving_mechanisms()]


def idle_mechanisms(
    config: Config, case: Case, only: str | None, experts_reached: Sequence[float]
) -> tuple[str, ...]:
    """`only` is the half that was judged; `experts_reached` is the share that each router chose."""

    def applies(mechanism: Mechanism) -> bool:
        if "tower" in mechanism.components:  # without media, one line stands for them all
            return only != "text" and (bool(case.grids) or mechanism is TOWER)
        return only != "vision" and case.layout is not None

    idle = [m.idle for m in mechanisms(config) if applies(m) and not m.reached(case)]
    idle += _idle_in_traffic(case.forest) if case.forest and only != "vision" else ()
    if experts_reached and (share := 1 - sum(experts_reached) / len(experts_reached)) > 0.1:
        idle.append(f"{share:.0%} {NEVER_CHOSEN}")
    return tuple(idle)


def idle_in_all(runs: Sequence[Sequence[str]]) -> list[str]:
    """From what each of a model's runs left idle, what none of them reached."""
    any_tower = VisionConfig(width=0, attention_width=0, heads=0, layers=0, mlp_width=0)
    of_tower = {mechanism.idle for mechanism in _tower_mechanisms(any_tower)}

    def leaves_idle(run: Sequence[str], line: str) -> bool:
        if line.endswith(NEVER_CHOSEN):
            return any(other.endswith(NEVER_CHOSEN) for other in run)
        return line in run or (line in of_tower and TOWER.idle in run)

    lines = dict.fromkeys(line for run in runs for line in run)
    idle = [line for line in lines if all(leaves_idle(run, line) for run in runs)]
    shares = [line for line in idle if line.endswith(NEVER_CHOSEN)]
    least = sorted(shares, key=lambda line: (len(line), line))[:1]
    return [line for line in idle if line not in shares] + least
