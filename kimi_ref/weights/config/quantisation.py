"""What a checkpoint's configs say of its quantisation, in each maker's words.

A scheme with no decoder, or a key that is not known, is only noted here. It is refused when a
weight that it may describe is read.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kimi_ref.files import read_json
from kimi_ref.weights.config.fields import Fields
from kimi_ref.weights.config.known_keys import KNOWN_KEYS
from kimi_ref.weights.formats.awq import Awq
from kimi_ref.weights.formats.base import BlockShape, Format
from kimi_ref.weights.formats.fp8 import Fp8
from kimi_ref.weights.formats.gptq import Gptq
from kimi_ref.weights.formats.identify import NarrowType, Quantisation, Scheme
from kimi_ref.weights.formats.int8 import Int8
from kimi_ref.weights.formats.mxfp4 import Mxfp4
from kimi_ref.weights.formats.mxfp8 import Mxfp8
from kimi_ref.weights.formats.nvfp4 import Nvfp4
from kimi_ref.weights.formats.packed_int import PackedInt
from kimi_ref.weights.formats.undecodable import Undecodable

MODELOPT_CONFIG, GPTQ_CONFIG = "hf_quant_config.json", "quantize_config.json"
_BY_TENSOR, _BY_CHANNEL = (None, None), (1, None)


def read_quantisation(folder: Path, document: Mapping[str, Any]) -> Quantisation:
    """`document` is the folder's config.json. ModelOpt and GPTQ may be described only beside it."""
    sections = list(_sections(document, str(folder / "config.json")))
    if (path := folder / MODELOPT_CONFIG).exists():
        modelopt = Fields(read_json(path), f"{path}: ")
        sections.append(_optional(modelopt, "quantization") or modelopt)
    if not sections and (path := folder / GPTQ_CONFIG).exists():
        sections.append(Fields({"quant_method": "gptq"} | read_json(path), f"{path}: "))
    return _combined(sections)


def parse_quantisation(document: Mapping[str, Any], where: str = "config.json") -> Quantisation:
    return _combined(list(_sections(document, where)))


def _optional(f: Fields, key: str) -> Fields | None:
    return f.section(key) if f.get(key, None) else None


def _members(f: Fields, key: str) -> list[Fields]:
    """The objects within an optional object."""
    owner = _optional(f, key)
    return [owner.section(name) for name in owner.values] if owner else []


def _sections(document: Mapping[str, Any], where: str) -> Iterator[Fields]:
    top = Fields(document, f"{where}: ")
    for owner in filter(None, [top, _optional(top, "text_config")]):
        if section := _optional(owner, "quantization_config"):
            yield section


def _combined(sections: list[Fields]) -> Quantisation:
    schemes = dict.fromkeys(scheme for f in sections for scheme in _schemes(f))
    unknown = [s.format.name for s in schemes if isinstance(s.format, Undecodable)]
    transformed = any(f.get("transform_config", None) for f in sections)
    return Quantisation(
        schemes=tuple(s for s in schemes if not isinstance(s.format, Undecodable)),
        kv_cache=next(filter(None, map(_kv_cache, sections)), None),
        unknown=" or ".join(unknown) or None,
        transformed=transformed,
        unknown_key=next((key for f in sections for key in _unknown_keys(f)), None),
    )


def _unknown(name: object) -> list[Scheme]:
    return [Scheme(Undecodable(scheme=f"{name!s:.80}"))]


def _method(f: Fields) -> str:
    method = str(f.get("quant_method", None)).lower()
    return "modelopt" if "quant_algo" in f.values or method.startswith("modelopt") else method


def _places(f: Fields) -> Iterator[tuple[Fields, str]]:
    """Each object that describes weights, with its entry in `KNOWN_KEYS`."""
    if (method := _method(f)) not in KNOWN_KEYS:
        return
    yield from ((x, method) for x in [f, *_members(f, "dynamic"), *_members(f, "quantized_layers")])
    if method == "compressed-tensors":
        for group in _members(f, "config_groups"):
            yield group, "compressed-tensors' group"
            yield from ((x, "compressed-tensors' weights") for x in _stages(group, "weights"))
    for layer in _quark_layers(f):
        yield layer, "quark's layer"
        yield from ((x, "quark's weight") for x in _stages(layer, "weight"))


def _unknown_keys(f: Fields) -> Iterator[str]:
    for owner, place in _places(f):
        for key, value in owner.values.items():
            if key not in KNOWN_KEYS[place] and value not in (None, {}, []):
                yield f"{owner.where.rpartition(': ')[2]}{key}"


def _schemes(f: Fields) -> list[Scheme]:
    method = _method(f)
    if f.is_null("quant_method", None) and "bits" in f.values:
        return []  # MLX's, whose tensors say everything
    readers = {
        "modelopt": _modelopt,
        "fp8": _fp8,
        "compressed-tensors": _compressed_tensors,
        "quark": _quark,
        "awq": _awq,
        "gptq": _gptq,
    }
    if method in readers:
        # GPTQModel's `dynamic` gives some modules other bits, groups or scales.
        others = (Fields({**f.values, **m.values}, m.where) for m in _members(f, "dynamic"))
        return [scheme for variant in [f, *others] for scheme in readers[method](variant)]
    return _unknown(f.get("quant_method", None) or "a quantization_config with no quant_method")


def _kv_cache(f: Fields) -> NarrowType | None:
    if isinstance(f.get("kv_cache_scheme", None), dict):
        return _precision(f.section("kv_cache_scheme"))
    for layer in _members(f, "kv_cache_quant_config"):
        return _quark_precision(layer, "output_tensors")
    named = f.get("kv_cache_quant_algo", None) or f.get("kv_cache_scheme", None)
    return "fp8" if named == "FP8" else "fp4" if named == "NVFP4" else None


def _group(f: Fields) -> BlockShape:
    return _BY_CHANNEL if f.get("group_size", -1) in (-1, None) else (1, f.count("group_size"))


def _fp8(f: Fields) -> list[Scheme]:
    for key, only in [("fmt", "e4m3"), ("format", "float8_e4m3fn")]:
        if (kind := f.get(key, only)) not in (only, "e4m3", "fp8"):
            return _unknown(f"FP8 in {kind}")
    if (meaning := f.get("weight_scale_semantics", None)) not in (None, "inverse"):
        return _unknown(f"FP8 whose weight_scale_semantics is {meaning}")
    in_blocks = not f.is_null("weight_block_size", None)
    blocks = [f.pair("weight_block_size")] if in_blocks else [_BY_TENSOR, _BY_CHANNEL]
    inputs: NarrowType | None = None if f.is_null("activation_scheme", None) else "fp8"
    return [Scheme(Fp8(block=block, divides=bool(meaning)), inputs) for block in blocks]


def _awq(f: Fields) -> list[Scheme]:
    """Where `zero_point` is false, GPTQModel stores them all the same, each as 8."""
    layout = str(f.get("version", None) or f.get("format", "gemm")).lower()
    layout = "llm-awq" if f.get("backend", None) == "llm-awq" else layout
    if (layout, f.get("bits", 4)) != ("gemm", 4):
        return _unknown(f"AWQ in the {layout} layout, of {f.get('bits', 4)} bits")
    return [Scheme(Awq(block=_group(f)))] if "group_size" in f.values else []


def _gptq(f: Fields) -> list[Scheme]:
    layout = f.get("checkpoint_format", None) or f.get("format", "gptq")
    if f.get("is_marlin_format", False):
        layout = "marlin"
    bits, words = f.get("bits", 4), f.get("pack_dtype", "int32")
    if layout not in ("gptq", "gptq_v2") or bits not in (2, 3, 4, 8) or words != "int32":
        return _unknown(f"{bits}-bit GPTQ in the {layout} layout, in words of {words}")
    version = re.search(r"gptqmodel:(\d{1,9})", str(f.get("meta", None)))
    shifted = bool(version) and layout == "gptq"
    if version and shifted and bits == 3 and int(version[1]) < 7:  # their shift fits no code
        return _unknown("3-bit GPTQ from GPTQModel before version 7")
    kind = Gptq(
        bits=int(bits),
        block=_group(f),
        zero_offset=int(layout == "gptq"),
        borrows=shifted and bits != 3,
        indexed=bool(f.get("desc_act", False)),
    )
    return [Scheme(kind)]


def _precision(arguments: Fields | None) -> NarrowType | None:
    """Of compressed-tensors' description of activations or of a cache."""
    kind = arguments and f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}"
    known: dict[object, NarrowType] = {"float4": "fp4", "float8": "fp8", "int8": "int8"}
    return known.get(kind)


_PACKINGS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mixed-precision", "dense", None),
)


def _compressed_tensors(f: Fields) -> list[Scheme]:
    sparsity = _optional(f, "sparsity_config")
    if sparsity and (packing := sparsity.get("format", "dense")) != "dense":
        return _unknown(f"compressed-tensors' {packing}")
    schemes = []
    for group in _members(f, "config_groups"):
        if weights := _optional(group, "weights"):
            packing = group.get("format", None) or f.get("format", None)
            activations = _precision(_optional(group, "input_activations"))
            schemes += [Scheme(x, activations) for x in _compressed_formats(weights, packing)]
    return schemes


def _compressed_formats(f: Fields, packing: object) -> list[Format]:
    kind = f.get("type", "float" if "fp" in str(packing) else "int")
    bits, strategy = f.count("num_bits"), f.get("strategy", None)
    block = _BY_TENSOR if strategy == "tensor" else _group(f)
    if strategy == "block":
        block = f.pair("block_structure")
    asymmetric = not f.flag("symmetric", True)
    if packing in _PACKINGS and kind == "int" and 2 <= bits <= 8:
        reordered = f.get("actorder", None) in (True, "group", "dynamic")
        return [
            PackedInt(bits=bits, block=block, zero_point=asymmetric, reordered=reordered),
            Int8(bits=bits, block=block, zero_point=asymmetric),
        ]
    if packing in _PACKINGS and kind == "float" and not asymmetric:
        if bits == 8:
            return [Fp8(block=block), *[Mxfp8()] * (block == Mxfp8.block)]
        if known := [x for x in (Mxfp4(), Nvfp4()) if (x.bits, x.block) == (bits, block)]:
            return [*known]
    described = f"{'asymmetric ' * asymmetric}{kind}{bits}, group_size {block[1]}"
    return [Undecodable(scheme=f"compressed-tensors' {packing!s:.40} ({described:.60})")]


_MODELOPT = {
    "NVFP4": Scheme(Nvfp4(), "fp4"),
    "W4A16_NVFP4": Scheme(Nvfp4()),
    "W4A8_NVFP4_FP8": Scheme(Nvfp4(), "fp8"),
    "MXFP4": Scheme(Mxfp4(), "fp4"),
    "W4A16_MXFP4": Scheme(Mxfp4()),
    "W4A8_MXFP4_FP8": Scheme(Mxfp4(), "fp8"),
    "FP8": Scheme(Fp8(block=_BY_TENSOR), "fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(Fp8(block=_BY_CHANNEL), "fp8"),
    "FP8_PB_WO": Scheme(Fp8()),
    "FP8_BLOCK_SCALES": Scheme(Fp8(), "fp8"),
    "MXFP8": Scheme(Mxfp8(), "fp8"),
    "W8A16": Scheme(Int8()),
}


def _modelopt(f: Fields) -> list[Scheme]:
    algorithm = f.get("quant_algo", None)
    if algorithm == "MIXED_PRECISION":
        return [scheme for layer in _members(f, "quantized_layers") for scheme in _modelopt(layer)]
    if algorithm is None:  # only the cache is quantised
        return []
    if not (scheme := _MODELOPT.get(str(algorithm).upper())):
        return _unknown(f"ModelOpt's {algorithm}")
    if isinstance(scheme.format, Nvfp4) and not f.is_null("group_size", None):
        scheme = scheme._replace(format=Nvfp4(block=_group(f)))
    return [scheme]


def _stages(layer: Fields, key: str) -> list[Fields]:
    """An optional object, or a list: Quark may quantise a tensor in several stages."""
    value = layer.get(key, None) or []
    stages = value if isinstance(value, list) else [value]
    return [Fields({key: stage}, layer.where).section(key) for stage in stages]


def _quark_precision(layer: Fields, key: str) -> NarrowType | None:
    known: dict[str, NarrowType] = {"fp4": "fp4", "fp8_e4m3": "fp8", "int8": "int8"}
    return next((known.get(str(s.get("dtype"))) for s in _stages(layer, key)), None)


def _quark_layers(f: Fields) -> list[Fields]:
    others = _members(f, "layer_quant_config") + _members(f, "layer_type_quant_config")
    return _stages(f, "global_quant_config") + others


def _quark(f: Fields) -> list[Scheme]:
    known: dict[str, Format] = {
        "fp4 per_group 32": Mxfp4(),
        "fp8_e4m3 per_tensor": Fp8(block=_BY_TENSOR),
        "fp8_e4m3 per_channel": Fp8(block=_BY_CHANNEL),
    }
    schemes = []
    for layer in _quark_layers(f):
        stages = _stages(layer, "weight")
        described = ", then ".join(
            " ".join(str(s.get(k)) for k in ("dtype", "qscheme", "group_size") if s.get(k, None))
            for s in stages
        )
        axes = {"per_channel": (0, None), "per_group": (-1, 1, None)}
        for s in stages:  # in a square matrix, no shape shows which axis the scales lie along
            if (axis := s.get("ch_axis", None)) not in axes.get(
                str(s.get("qscheme", None)), (axis,)
            ):
                described += f" with a ch_axis of {axis}"
        if described == "fp8_e4m3 per_block":
            known[described] = Fp8(block=stages[0].pair("block_size"))
        if described in known:
            schemes.append(Scheme(known[described], _quark_precision(layer, "input_tensors")))
        elif described:
            schemes += _unknown(f"Quark's {described}")
    return schemes
