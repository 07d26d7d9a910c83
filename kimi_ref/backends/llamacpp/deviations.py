"""Where llama-cpp-python 0.3.38 departs from the releases, with repairs for Kimi-VL's tower."""

from collections.abc import Collection
from pathlib import Path

from kimi_ref.backends.deviation import Deviation, embedded_pads
from kimi_ref.backends.llamacpp.writer import finish
from kimi_ref.config import Config
from kimi_ref.weights.gguf import layout
from kimi_ref.weights.gguf.files import open_gguf

_HYBRIDS = ("kimi-linear", "kimi-k3", "kimi-k3.1")

DEVIATIONS = (
    embedded_pads("kimi-k2.5", "kimi-k3", "kimi-k3.1"),
    Deviation(
        "l2-eps",
        _HYBRIDS,
        "KDA's L2 norm uses `rms_norm_eps`, not 1e-6",
        lambda config: {"l2_eps": config.text.norm_eps},
    ),
    Deviation(
        "latent-eps",
        ("kimi-vl", "kimi-k2.5", *_HYBRIDS),  # K2's `rms_norm_eps` is 1e-6
        "MLA's latent norms use `rms_norm_eps`, not 1e-6",
        lambda config: {"latent_eps": config.text.norm_eps},
    ),
    Deviation("yarn-betas", ("kimi-k2",), "YaRN's `beta_fast` is 32, whatever the file says"),
    Deviation(
        "kimivl-graph",
        ("kimi-vl",),
        "the position table is resampled bilinearly, and the projector uses tanh's GELU",
    ),
    Deviation(
        "qk-order",
        ("kimi-vl",),
        "the converter leaves the tower's q and k in an order that its RoPE does not expect",
    ),
)
TOWER_REPAIRS = frozenset({"kimivl-graph", "qk-order"})


def repair_tower(given: Path, repaired: Path, config: Config, repairs: Collection[str]) -> None:
    """Copy a `kimivl` file. Its values are only moved, so quantised ones stay as they are."""
    import gguf

    assert config.vision
    reader, writer = open_gguf(given), gguf.GGUFWriter(repaired, "clip")
    as_k25 = "kimivl-graph" in repairs  # K2.5's graph has the maths of Kimi-VL's release
    for key, field in reader.fields.items():
        # K2.5's graph would also heed the limits on a picture's size.
        if key.startswith("clip.") and not key.endswith("_pixels"):
            value = "kimik25" if as_k25 and key.endswith("projector_type") else field.contents()
            writer.add_key_value(key, value, *field.types)
    for tensor in reader.tensors:
        data = tensor.data
        if as_k25 and tensor.name == layout.POSITION_TABLE:
            data = data.reshape(*config.vision.table_size, -1)
        if "qk-order" in repairs and tensor.name.split(".")[-2] in ("attn_q", "attn_k"):
            data = data[layout.qk_order(config).numpy()]
        writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    finish(writer)
