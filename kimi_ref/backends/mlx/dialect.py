"""The config keys that MLX needs beside the released ones."""

from collections.abc import Mapping
from typing import Any

from kimi_ref.config import Config
from kimi_ref.errors import InputError


def mlx_config(document: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """A released config.json that both MLX packages read correctly. It stays a released one."""
    if config.text.indexer:
        raise InputError("mlx: neither mlx-lm nor mlx-vlm has K3.1's indexer")
    result, vision = dict(document), config.vision
    if vision and document["model_type"] != "kimi_k3":
        # mlx-vlm ignores the released size keys of these towers; its defaults are the full sizes.
        result["vision_config"] = document["vision_config"] | {
            "depth": vision.layers,
            "embed_dim": vision.width,
            "hidden_size": vision.width,
            "num_heads": vision.heads,
            "intermediate_size": vision.mlp_width,
        }
    return result
