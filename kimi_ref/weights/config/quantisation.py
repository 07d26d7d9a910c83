"""A config's `quantization_config`. What cannot be decoded is refused by name."""

from collections.abc import Mapping
from typing import Any, NoReturn

from kimi_ref.weights.config.fields import Fields
from kimi_ref.weights.formats.decoders import Blocking

_CODE_TYPES = {"pack-quantized": "int", "mxfp4-pack-quantized": "float"}


def parse_blocking(document: Mapping[str, Any], where: str = "config.json") -> Blocking:
    top, found = Fields(document, f"{where}: "), set()
    for owner in [top, top.section("text_config")] if "text_config" in document else [top]:
        if owner.get("quantization", None):
            _unsupported(owner, "quantization", f"MLX's {owner.get('quantization')!r:.80}")
        if owner.get("quantization_config", None):
            found.add(_blocking(owner.section("quantization_config")))
    if len(found) > 1:
        top.refuse("quantization_config", "disagrees with the one in text_config")
    return found.pop() if found else Blocking()


def _unsupported(f: Fields, key: str, name: object) -> NoReturn:
    f.refuse(key, f"{name} is not supported; only MXFP4, symmetric INT4 and block FP8 are decoded")


def _blocking(f: Fields) -> Blocking:
    if algorithm := f.get("quant_algo", None):
        _unsupported(f, "quant_algo", f"{algorithm} ({f.get('quant_method', 'modelopt')})")
    if (method := f.get("quant_method")) == "compressed-tensors":
        return _compressed_tensors(f)
    if method != "fp8":
        _unsupported(f, "quant_method", method)
    f.one_of("fmt", "e4m3", default="e4m3")
    if f.is_null("weight_block_size", None):
        _unsupported(f, "weight_block_size", "fp8 without blocks")
    return Blocking(block=f.pair("weight_block_size"))


def _code_type(f: Fields) -> str:
    if (packing := str(f.get("format"))) not in _CODE_TYPES:
        _unsupported(f, "format", packing)
    return _CODE_TYPES[packing]


def _compressed_tensors(f: Fields) -> Blocking:
    usual_type = _code_type(f)
    if f.get("transform_config", None):
        _unsupported(f, "transform_config", "a transform of the weights")
    groups, sizes = f.section("config_groups"), set()
    for group in map(groups.section, groups.values):
        code_type = usual_type if group.is_null("format", None) else _code_type(group)
        weights = group.section("weights")
        weights.one_of("num_bits", 4)
        weights.one_of("type", code_type, default=code_type)
        weights.one_of("symmetric", True, default=True)
        weights.one_of("strategy", "group", default="group")
        weights.one_of("actorder", None, False, "weight", "static", default=None)
        if code_type == "float":
            weights.one_of("group_size", Blocking.group)
        sizes.add(weights.count("group_size"))
    if len(sizes) != 1:
        f.refuse("config_groups", f"expected one group size, got {sorted(sizes)}")
    return Blocking(group=sizes.pop())
