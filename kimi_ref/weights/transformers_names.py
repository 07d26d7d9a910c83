"""What transformers calls the modules that a release names otherwise.

The loader, the recorder's name maps and the transformers backend all read this one table. The
MoE is not in it: transformers always calls it `mlp`, and the release's name depends on the config.
"""

import re

THEIR_BLOCK, RELEASED_BLOCK = "model.vision_tower.layers.{n}", "vision_tower.encoder.blocks.{n}"

# The start of a name in transformers -> the same in a release. The longest that fits applies.
# As in a name map, `{n}` stands for a number and `*` for any text.
OF_K25 = {
    "model.language_model.": "language_model.model.",
    "model.vision_tower.": "vision_tower.",
    THEIR_BLOCK: RELEASED_BLOCK,
    f"{THEIR_BLOCK}.norm1": f"{RELEASED_BLOCK}.norm0",
    f"{THEIR_BLOCK}.attn.proj": f"{RELEASED_BLOCK}.wo",
    f"{THEIR_BLOCK}.norm2": f"{RELEASED_BLOCK}.norm1",
    f"{THEIR_BLOCK}.mlp.fc1": f"{RELEASED_BLOCK}.mlp.fc0",
    f"{THEIR_BLOCK}.mlp.fc2": f"{RELEASED_BLOCK}.mlp.fc1",
    "model.vision_tower.final_layernorm": "vision_tower.encoder.final_layernorm",
    "model.mm_projector": "mm_projector",
    "model.mm_projector.in_proj": "mm_projector.proj.0",
    "model.mm_projector.act": "mm_projector.proj.1",
    "model.mm_projector.out_proj": "mm_projector.proj.2",
}
OF_LINEAR = {"*.forget_gate.": "*."}


def _pattern(start: str) -> re.Pattern[str]:
    pattern = re.escape(start).replace(r"\{n\}", r"(\d+)").replace(r"\*", "(.*)")
    # `save_pretrained` leaves `model.` off the tower and the projector.
    return re.compile(re.sub(r"^model\\\.(?=vision|mm_)", r"(?:model\\.)?", pattern))


_RULES = [
    (_pattern(theirs), re.sub(r"\{n\}|\*", r"\\g<1>", released))
    for theirs, released in sorted((OF_K25 | OF_LINEAR).items(), key=lambda item: -len(item[0]))
]


def released_name(name: str) -> str:
    """A module's or a weight's name in transformers -> its name in a release."""
    for pattern, template in _RULES:
        if found := pattern.match(name):
            return found.expand(template) + name[found.end() :]
    return name
