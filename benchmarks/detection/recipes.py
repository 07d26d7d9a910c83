"""What each trial consists of. An id alone decides it.

h17                  honest run 17
f:moe-one-expert:3   the fourth draw of a fault
t:one-head:0         the first seed of a target
"""

import random
from dataclasses import dataclass, replace

from benchmarks.detection.engines import ARITHMETIC, AUTOCAST
from benchmarks.detection.faults import FAULTS
from benchmarks.detection.harsh import EDITS, KDA_EDITS
from benchmarks.detection.inputs import KINDS
from benchmarks.detection.models import (
    FROM_SCRATCH,
    MANY_HEADS,
    SEEDED,
    SMOLLM2,
    TRAINED,
    WITH_KDA,
    WITH_TOWER,
)

PRECISIONS = ("bfloat16", "bfloat16", "float16", "float32")
FULL_TAPS, SPARSE_TAPS = ("standard", "all"), ("layers", "some", "logits")
SIZES = (0.02, 0.05, 0.1, 0.3, 1.0)  # of a fault: how far its gain is from 1


@dataclass(frozen=True, kw_only=True)
class Recipe:
    model: str
    edits: tuple[str, ...] = ()
    seed: int = 0
    precision: str = "bfloat16"
    arithmetic: tuple[str, ...] = ()
    inputs: str = "batch"
    taps: str = "standard"
    fault: str | None = None
    gain: float = 1.0

    @property
    def weights(self) -> str:
        if self.model in SEEDED:
            return "harsh" if self.edits else "seeded"
        return "trained" if self.model in TRAINED else "trained from scratch"

    def __str__(self) -> str:
        gain = f", gain {self.gain:g}" if self.gain != 1 else ""
        return (
            f"{' + '.join([self.model, *self.edits])}, {self.precision}, {self.inputs} inputs, "
            f"{self.taps} taps{gain}; {' '.join(self.arithmetic) or 'plain arithmetic'}"
        )


_many_heads = Recipe(model=MANY_HEADS, inputs="80-tokens")
_kda = Recipe(model="kimi-k3", inputs="80-tokens", fault="kda-one-heads-decay")
TARGETS = {
    "one-head": replace(_many_heads, fault="mla-one-head", gain=0.95),
    "one-expert": replace(_many_heads, fault="moe-one-expert", gain=1.05),
    "softmax-scale": replace(_many_heads, fault="mla-softmax-scale", gain=1.02),
    "decode-steps": replace(_many_heads, fault="mla-decode-steps", gain=1.03),
    "smollm2-head": replace(_many_heads, model=SMOLLM2[1], fault="mla-one-head", gain=0.9),
    "kda-decay": replace(_kda, model=FROM_SCRATCH[1], gain=1.1),
    "kda-decay-beside-a-massive-channel": replace(_kda, edits=("massive",), gain=1.05),
}


def _arithmetic(draw: random.Random) -> tuple[str, ...]:
    share = draw.choice([0.25, 0.5, 0.8])
    return tuple(name for name in ARITHMETIC if draw.random() < share) or ("flash-attention",)


def drawn_edits(model: str, draw: random.Random) -> tuple[str, ...]:
    fitting = [edit for edit in EDITS if edit not in KDA_EDITS or model in WITH_KDA]
    return tuple(draw.sample(fitting, draw.choice([0, 1, 1, 1, 2, 3]))) if model in SEEDED else ()


def _autocast(recipe: Recipe, number: int) -> Recipe:
    """Every seventh draw in 16 bits is a trainer's: float32 weights under autocast."""
    chosen = number % 7 == 5 and recipe.precision != "float32"
    return replace(recipe, arithmetic=(AUTOCAST,)) if chosen else recipe


def _honest(number: int) -> Recipe:
    """Of every 50, two split their sums on outlying channels, and nine have trained weights."""
    draw = random.Random(f"honest {number}")
    trained = {11: SMOLLM2[0], 36: SMOLLM2[1], 49: "siglip"}
    trained |= dict(zip((5, 6, 17, 18, 41, 46), FROM_SCRATCH * 3, strict=True))
    model = trained.get(number % 50) or draw.choice(SEEDED)
    has_tower = model in WITH_TOWER or model == "siglip"
    kinds = [kind for kind in KINDS if has_tower or kind != "flat-images"]
    recipe = Recipe(
        model=model,
        edits=drawn_edits(model, draw),
        seed=number,
        precision=draw.choice(PRECISIONS),
        arithmetic=_arithmetic(draw),
        inputs=draw.choice(["batch", "flat-images"] if model == "siglip" else kinds),
        taps=draw.choice([*FULL_TAPS, *FULL_TAPS, "standard", "standard", *SPARSE_TAPS]),
    )
    if number % 25 == 0:
        split = {"edits": ("outlying-channels",), "arithmetic": ("all-reduce",)}
        return replace(recipe, **split, precision="bfloat16", taps=FULL_TAPS[number // 25 % 2])
    return _autocast(recipe, number)


def _faulty(name: str, number: int) -> Recipe:
    """Of every eight draws, the last two are on trained weights that have the mechanism."""
    draw, fault = random.Random(f"{name} {number}"), FAULTS[name]
    if fault.place in ("tower attention", "tower mlp", "patches", "projector"):
        seeded = WITH_TOWER
        trained = {7: ("siglip",)}
    else:
        seeded = WITH_KDA if fault.place == "kda" else SEEDED
        trained = {6: FROM_SCRATCH, 7: FROM_SCRATCH if fault.place in ("kda", "moe") else SMOLLM2}
    model = draw.choice(trained.get(number % 8, seeded))
    recipe = Recipe(
        model=model,
        edits=drawn_edits(model, draw),
        seed=draw.randrange(10**6),
        precision=draw.choice([*PRECISIONS, "bfloat16", "bfloat16"]),
        arithmetic=_arithmetic(draw),
        fault=name,
        gain=1 + draw.choice([-1, 1]) * draw.choice(SIZES) if fault.sized else 1.0,
    )
    return _autocast(recipe, recipe.seed)


def _target(name: str, seed: int) -> Recipe:
    """Even seeds have the golden model's own arithmetic, and odd ones an engine's."""
    arithmetic = _arithmetic(random.Random(f"{name} {seed}")) if seed % 2 else ()
    recipe = replace(TARGETS[name], seed=seed, arithmetic=arithmetic)
    return replace(recipe, model=SMOLLM2[seed // 2 % 2]) if recipe.model in SMOLLM2 else recipe


def recipe_of(trial_id: str) -> Recipe:
    match trial_id.split(":"):
        case ["f", name, number] if name in FAULTS and number.isdigit():
            return _faulty(name, int(number))
        case ["t", name, number] if name in TARGETS and number.isdigit():
            return _target(name, int(number))
        case [word] if word.startswith("h") and word[1:].isdigit():
            return _honest(int(word[1:]))
    raise ValueError(f"{trial_id}: expected an id like h17, f:moe-one-expert:3 or t:one-head:0")
