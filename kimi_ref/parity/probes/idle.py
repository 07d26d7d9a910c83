"""The mechanisms that a run reaches, and those that it leaves idle, so that no verdict covers."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Literal

import torch

from kimi_ref.config import Config, TextConfig, VisionConfig
from kimi_ref.parity.run.case import Case
from kimi_ref.parity.run.rows import Rows
from kimi_ref.parity.run.taps import Tap
from kimi_ref.text.rope import rope_frequencies
from kimi_ref.weights.config.write import context_length

KERNEL_CHUNK = 64  # the chunk of fla's KDA kernels, and of most ports
SPLIT_LENGTH = 8 * 640  # a port that shares a prompt among 8 chips may do so only past this
BYTE_IDS, SHORT_IDS = 2**8, 2**16  # so many ids fit in 8 and in 16 bits
MOST_EXPERTS = "nine in ten of the experts"
NEVER_CHOSEN = "of the experts (never chosen)"  # follows their share

Component = Literal["tower", "embedding", "KDA", "MLA", "indexer", "experts"]
ATTENTION: tuple[Component, ...] = ("KDA", "MLA")
Chosen = Sequence[Collection[int]]  # for each router, the experts that it chose


@dataclass(frozen=True)
class Feature:
    name: str
    lack: str  # what is missing from inputs that leave it idle
    components: tuple[Component, ...]  # those of the model's that it runs in
    reached: Callable[[Case], bool]
    traffic: bool | None = None  # whether only serving traffic can reach it, or only other runs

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


def _rows(case: Case) -> Rows:
    assert case.rows
    return case.rows


def _sequences(case: Case) -> list[torch.Tensor]:
    """The positions of each sequence's tokens."""
    return [_rows(case).positions.flatten()[path] for path in _rows(case).paths]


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


def _largest_id(case: Case, media_token_id: int | None) -> int:
    if (ids := case.inputs.get("input_ids")) is None:
        return 0
    real = case.inputs.get("attention_mask", torch.ones_like(ids)).bool()
    return int((ids * (real & (ids != (media_token_id or -1)))).max())


def _decoded(case: Case) -> list[int]:
    """The columns that came through the cache one at a time."""
    return [step.start for step in _rows(case).continued if step.stop - step.start == 1]


def _of_decoded(case: Case, values: torch.Tensor) -> list[int]:
    """From [B, T], the values of the tokens in those columns."""
    return values[:, _decoded(case)][_rows(case).real[:, _decoded(case)]].tolist()


def _padded(case: Case, left: bool) -> bool:
    """Whether padding stands before a token, where attention could see it; or else after one."""
    real = _rows(case).real.int()
    return bool((real.diff() == (1 if left else -1)).any())


def _has_empty_sequence(case: Case) -> bool:
    """One at the end shifts no other."""
    bounds = _rows(case).cu_seqlens
    return bounds is not None and bool(((bounds.diff() == 0) & (bounds[1:] < bounds[-1])).any())


TOWER = Feature("the vision tower", "no media", ("tower",), lambda case: bool(case.grids))


def _tower_mechanisms(vision: VisionConfig) -> Iterator[Feature]:
    def tower(name: str, lack: str, reached: Callable[[list[list[int]]], bool]) -> Feature:
        return Feature(name, lack, ("tower",), lambda case: reached(case.grids))

    yield TOWER
    yield tower(
        "position-table resampling",
        "only the table's own grid",
        lambda grids: any((h, w) != vision.table_size for _, h, w in grids),
    )
    yield tower(
        "rows against columns", "only square grids", lambda grids: any(h != w for _, h, w in grids)
    )
    if vision.max_frames > 1:
        yield tower(
            "time embedding and frame pooling",
            "no clip",
            lambda grids: any(g[0] > 1 for g in grids),
        )
    yield tower(
        "item boundaries",
        "no two items of different sizes",
        lambda grids: len(set(map(math.prod, grids))) > 1,
    )
    yield tower(
        "one size in two shapes",
        "no grids such as 4x6 and 6x4",
        lambda grids: any(
            a != b and math.prod(a) == math.prod(b) for a, b in combinations(grids, 2)
        ),
    )


def _length_mechanisms(config: Config) -> Iterator[Feature]:
    """Those that need enough tokens, or enough distance between them."""
    text = config.text

    def past(name: str, tokens: int, *components: Component) -> Feature:
        lack = f"no more than {tokens:,} tokens" if tokens > 1 else "one token"
        return Feature(name, lack, components, lambda case: _longest(case) > tokens)

    yield past("attention between tokens", 1, *ATTENTION)
    if text.kda_layers:
        yield past("KDA's state across chunks", KERNEL_CHUNK, "KDA")
        yield Feature(
            "KDA on parallel keys",
            f"no token repeated {KERNEL_CHUNK} times in a row",
            ("KDA",),
            lambda case: _longest_repeat(case, config.media_token_id) >= KERNEL_CHUNK,
        )
    if text.indexer and text.sparse_layers:
        top_k = text.indexer.top_k
        yield past("key selection", top_k, "indexer")
        yield Feature(
            "key selection through the cache",
            f"no decode step after {top_k:,} tokens",
            ("indexer",),
            lambda case: max(_of_decoded(case, _rows(case).counts), default=0) >= top_k,
        )
    yield past("long prompts", SPLIT_LENGTH, *ATTENTION)
    if not rotates(text):
        return
    if reach := yarn_reach(text):
        yield Feature(
            "YaRN's frequencies",
            f"no more than {reach} positions",
            ("MLA",),
            lambda case: _span(case) >= reach,
        )
    far = context_length(text) // 4
    yield Feature(
        "RoPE at long range",
        f"no two tokens {far:,} positions apart",
        ("MLA",),
        lambda case: _span(case) >= far,
    )
    yield Feature(
        "far positions through the cache",
        f"no decode step past position {far:,}",
        ("MLA",),
        lambda case: bool((_rows(case).positions[:, _decoded(case)] >= far).any()),
    )


def _serving_mechanisms(config: Config) -> Iterator[Feature]:
    """Those that follow from how the tokens are fed. Serving engines do not pad."""

    def fed(
        name: str, lack: str, reached: Callable[[Case], object], traffic: bool | None = None
    ) -> Feature:
        return Feature(name, lack, ATTENTION, lambda case: bool(reached(case)), traffic)

    def decodes_several(case: Case) -> bool:
        return len(set(_of_decoded(case, _rows(case).owners))) > 1

    def starts(case: Case) -> list[int]:
        return [rows.start for rows in _rows(case).continued]

    yield fed("the cache", "no decode steps", _decoded)
    yield fed(
        "prefill in pieces",
        "no later step of several tokens",
        lambda case: len(starts(case)) > len(_decoded(case)),
    )
    yield fed("batching", "one sequence", lambda case: len(_sequences(case)) > 1)
    yield fed("a batch through the cache", "no decode steps of two sequences", decodes_several)
    yield fed("left padding", "none before a token", lambda case: _padded(case, left=True), False)
    yield fed("right padding", "none after a token", lambda case: _padded(case, left=False), False)
    yield fed(
        "padding in the cache",
        "no decode step after padding",
        lambda case: _decoded(case) and _padded(case, left=True),
        False,
    )
    yield fed("packing", "no row of several sequences", lambda case: _rows(case).has("packing"))
    yield fed("an empty sequence", "none packed before another", _has_empty_sequence, False)
    yield fed(
        "the prefix cache",
        "no request took another's prefix",
        lambda case: any(map(_rows(case).takes_a_prefix, starts(case))),
        True,
    )
    yield fed(
        "speculation",
        "no rejected draft",
        lambda case: any(map(_rows(case).rolls_back, starts(case))),
        True,
    )
    if config.vision:
        yield Feature(
            "padding with media",
            "no media in a padded batch",
            ("tower", *ATTENTION),
            lambda case: bool(case.prompt) and _rows(case).has("padding"),
            False,
        )
        yield Feature(
            "media in the cache",
            "no decode step after media",
            ("tower", *ATTENTION),
            lambda case: bool(case.prompt and _decoded(case)),
        )


def mechanisms(config: Config, chosen: Chosen = ()) -> list[Feature]:
    """Those of a model that only some inputs reach. Which experts ran depends on the weights."""
    tower = _tower_mechanisms(config.vision) if config.vision else ()
    found = [*tower, *_length_mechanisms(config), *_serving_mechanisms(config)]
    if config.text.vocab_size > SHORT_IDS:
        found.append(
            Feature(
                "token ids past 16 bits",
                f"none over {SHORT_IDS - 1:,}",
                ("embedding",),
                lambda case: _largest_id(case, config.media_token_id) >= SHORT_IDS,
            )
        )
    if (moe := config.text.moe) and config.text.moe_layers:
        most = bool(chosen) and _unchosen(config, chosen) <= 0.1
        found.append(Feature(MOST_EXPERTS, "", ("experts",), lambda _: most))
        if moe.experts > BYTE_IDS:
            high = any(max(experts, default=0) >= BYTE_IDS for experts in chosen)
            lack = f"none over {BYTE_IDS - 1} chosen"
            found.append(Feature("expert ids past 8 bits", lack, ("experts",), lambda _: high))
    return found


def _unchosen(config: Config, chosen: Chosen) -> float:
    assert config.text.moe
    return 1 - sum(map(len, chosen)) / len(chosen) / config.text.moe.experts


def stops_short(case: Case, taps: Sequence[Tap]) -> bool:
    """Whether logits alone stand for the layers, and lack some sequence's last token. A token
    shows nothing of those after it."""
    rows, kept = case.rows, case.logit_positions
    if not rows or kept is None or rows.served or not any(x.rows == "logits" for x in taps):
        return False
    last_layer = taps[-1].unit - 1
    if any(x.rows == "tokens" and x.carries_stream and x.unit >= last_layer for x in taps):
        return False
    ends = (divmod(int(path[-1]), len(rows.previous)) for path in rows.paths)
    spare = taps[-1].kind == "scores"  # the last token may be there only to be predicted
    return not all(column in kept[lane] or column - spare in kept[lane] for lane, column in ends)


def exercised_and_idle(
    config: Config,
    case: Case,
    only: str | None = None,
    chosen: Chosen = (),
    taps: Sequence[Tap] = (),
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of those reached, and a line for each other. `only` is the half that was judged."""
    text = only != "vision" and case.rows is not None
    blind = text and stops_short(case, taps)

    def applies(mechanism: Feature) -> bool:
        parts = set(mechanism.components)
        if "tower" in parts and (only == "text" or not (case.grids or mechanism is TOWER)):
            return False  # without media, one line stands for them all
        if mechanism.traffic not in (None, bool(case.rows and case.rows.served)):
            return False
        return parts == {"tower"} or (text and (bool(chosen) or "experts" not in parts))

    exercised, idle, decodes = [], [], text and bool(_decoded(case))
    for mechanism in filter(applies, mechanisms(config, chosen)):
        if mechanism.name.endswith((" through the cache", " in the cache")) and not decodes:
            continue  # "the cache" stands for them all
        if not mechanism.reached(case):
            few = mechanism.name == MOST_EXPERTS
            idle.append(
                f"{_unchosen(config, chosen):.0%} {NEVER_CHOSEN}" if few else mechanism.idle
            )
        elif blind:
            idle.append(f"{mechanism.name} (no logits of some sequence's last token)")
        else:
            exercised.append(mechanism.name)
    return tuple(exercised), tuple(idle)


def idle_in_all(exercised: Collection[str], idle: Sequence[str]) -> list[str]:
    """From the names and lines of all a model's runs, what none of them reached."""
    lines = [line for line in dict.fromkeys(idle) if line.partition(" (")[0] not in exercised]
    shares = [line for line in lines if line.endswith(NEVER_CHOSEN)]
    least = sorted(shares, key=lambda line: (len(line), line))[: MOST_EXPERTS not in exercised]
    return [line for line in lines if line not in shares] + least
