"""Writes the checkpoints beside it: `source/`, as each format's own package quantises it.

    python tests/weights/makers/make.py compressed-tensors modelopt quark awq gptq gptqmodel mlx

Each folder's `decoded.json` holds a digest of every matrix as that package decodes it again.
compressed-tensors and mlx-lm come with the extras. The others pin old versions of torch or
transformers, so install them with `pip install --no-deps --target` and put that on PYTHONPATH:

    nvidia-modelopt amd-quark autoawq auto-gptq gptqmodel
    accelerate evaluate ninja nvidia-ml-py onnxslim plotly pulp zstandard
    defuser device-smi logbar pypcre tokenicer
"""

import copy
import importlib.metadata
import importlib.util
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import kimi_ref
from kimi_ref.presets import PRESETS
from kimi_ref.weights.config.write import config_document
from kimi_ref.weights.names import weight_shapes
from tests.weights.edits import digest

HERE = Path(__file__).parent
SOURCE, FILE = HERE / "source", "model.safetensors"


def source():
    """A K2 of two layers in bfloat16, with normally distributed weights."""
    preset = PRESETS["kimi-k2-tiny"]
    text = preset.config.text
    mla = replace(text.mla, heads=2, q_rank=32, kv_rank=32, nope_dim=32, rope_dim=32, v_dim=32)
    moe = replace(text.moe, experts=3, top_k=2)
    sizes = {"vocab_size": 32, "width": 64, "layers": 2, "dense_width": 160, "moe_layers": (1,)}
    config = replace(preset.config, text=replace(text, mla=mla, moe=moe, **sizes))
    weights = kimi_ref.load(replace(preset, config=config)).origin.weights
    tensors = {}
    for name, shape in weight_shapes(config):
        value = weights.read(name)
        value = torch.randn(shape) * value.std() if len(shape) == 2 else value
        tensors[name] = value.float() if name.endswith("correction_bias") else value.bfloat16()
    SOURCE.mkdir(exist_ok=True)
    save_file(tensors, SOURCE / FILE, {"format": "pt"})
    write_json(SOURCE / "config.json", config_document(config))


def write_json(path, document):
    path.write_text(json.dumps(document, indent=1, default=str) + "\n")


class Branch(nn.Module):
    def __getitem__(self, number):
        return getattr(self, str(number))


def modules(dtype=torch.bfloat16):
    """The source as a tree of modules, in which the projections are `nn.Linear`."""
    root = Branch()
    for name, value in load_file(SOURCE / FILE).items():
        *path, leaf = name.split(".")
        owner = root
        for step in path:
            if not hasattr(owner, step):
                is_linear = "_proj" in step
                owner.add_module(step, nn.Linear(*value.T.shape, False) if is_linear else Branch())
            owner = getattr(owner, step)
        value = value if value.dtype == torch.float32 else value.to(dtype)
        setattr(owner, leaf, nn.Parameter(value.clone(), requires_grad=False))
    return root


def linears(root):
    return {name: module for name, module in root.named_modules() if isinstance(module, nn.Linear)}


def start(name, quantization_config=None):
    folder = HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    stated = {"quantization_config": quantization_config} if quantization_config else {}
    write_json(folder / "config.json", json.loads((SOURCE / "config.json").read_text()) | stated)
    return folder


def save(folder, tensors):
    save_file({name: x.contiguous().clone() for name, x in tensors.items()}, folder / FILE)


def finish(folder, package, decoded):
    matrices = {
        f"{name}.weight": f"{str(x.dtype).removeprefix('torch.')} {digest(x)}"
        for name, x in decoded.items()
    }
    made_by = f"{package} {importlib.metadata.version(package)}"
    write_json(folder / "decoded.json", {"package": made_by, "matrices": matrices})


def compressed_tensors():
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    in_groups = {"group_size": 32}
    for name, (preset, changes) in {
        "nvfp4": ("NVFP4", {}),
        "mxfp8": ("MXFP8", {}),
        "fp8-block": ("FP8_BLOCK", {}),
        "fp8-channel": ("FP8_DYNAMIC", {}),
        "fp8-tensor": ("FP8", {}),
        "int4-asymmetric": ("W4A16_ASYM", in_groups),
        "int3": ("W3A16", in_groups),
        "int8": ("W8A8", {}),
        "int8-asymmetric": ("W8A8", {"symmetric": False}),
        "int8-packed-asymmetric": ("W8A16", in_groups | {"symmetric": False, "strategy": "group"}),
    }.items():
        root, scheme = modules(), q.preset_name_to_scheme(preset, ["Linear"])
        arguments = scheme.weights = q.QuantizationArgs(**scheme.weights.model_dump() | changes)
        q.apply_quantization_config(root, q.QuantizationConfig(config_groups={"group_0": scheme}))
        for module in linears(root).values():  # what llm-compressor's min-max observer does
            weight, grid = module.weight.data, module.weight_scale.shape
            high, wide = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
            high = len(weight) if arguments.strategy == "tensor" else high
            blocks = [block for rows in weight.split(high) for block in rows.split(wide, 1)]
            low, top = (
                torch.stack([f(b) for b in blocks]).view(grid) for f in (torch.min, torch.max)
            )
            if (overall := getattr(module, "weight_global_scale", None)) is not None:
                overall.data = generate_gparam(weight.min(), weight.max())
            scale, zero = calculate_qparams(low, top, arguments, overall)
            module.weight_scale.data.copy_(scale)
            for key, parameter in module.named_parameters():
                if key == "weight_zero_point":
                    parameter.data.copy_(zero)
                elif key.startswith("input_"):
                    parameter.data.fill_("scale" in key)
        folder, compressor = (
            start(f"compressed-tensors-{name}"),
            ModelCompressor.from_pretrained_model(root),
        )
        compressor.compress_model(root)
        save(folder, root.state_dict())
        compressor.update_config(folder)
        compressor.decompress_model(root)
        finish(folder, "compressed-tensors", {n: m.weight for n, m in linears(root).items()})


def modelopt():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import quant_utils, unified_export_hf
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import (
        FP8QTensor,
        MXFP4QTensor,
        MXFP8QTensor,
        NVFP4QTensor,
    )

    def calibrate(root):
        for module in linears(root).values():
            module(torch.randn(8, module.in_features).bfloat16())

    def decode(module):
        shape, scale = (module.out_features, module.in_features), module.weight_scale
        if hasattr(module, "weight_scale_2"):
            scales = {
                "scale": scale,
                "double_scale": module.weight_scale_2,
                "block_sizes": {-1: 16},
            }
            return NVFP4QTensor(shape, torch.float32, module.weight.data).dequantize(**scales)
        if module.weight.dtype == torch.int8:
            return quant_utils.from_quantized_weight(module.weight, scale, "int8_wo", torch.float32)
        if scale.dtype == torch.uint8:
            is_fp4 = module.weight.dtype == torch.uint8
            codes = (MXFP4QTensor if is_fp4 else MXFP8QTensor)(
                shape, torch.float32, module.weight.data
            )
            return codes.dequantize(scale=scale, block_sizes={-1: 32})
        codes = FP8QTensor(shape, torch.float32, module.weight.data)
        if scale.ndim == 4:
            return codes.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
        return codes.dequantize(scale=scale.view(-1, 1))

    for name, recipe in {
        "nvfp4": mtq.NVFP4_DEFAULT_CFG,
        "mxfp4": mtq.MXFP4_DEFAULT_CFG,
        "mxfp8": mtq.MXFP8_DEFAULT_CFG,
        "int8": mtq.INT8_WEIGHT_ONLY_CFG,
        "fp8-tensor": mtq.FP8_DEFAULT_CFG,
        "fp8-channel": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    }.items():
        root = mtq.quantize(modules(), copy.deepcopy(recipe), None if "mx" in name else calibrate)
        stated = quant_utils.get_quant_config(root)
        # Some published NVFP4 checkpoints leave config.json as it was.
        in_config = None if name == "nvfp4" else convert_hf_quant_config_format(stated)
        folder = start(f"modelopt-{name}", in_config)
        write_json(folder / "hf_quant_config.json", stated)
        for module in linears(root).values():
            unified_export_hf._export_quantized_weight(module, torch.bfloat16)
        save(folder, quant_utils.postprocess_state_dict(root.state_dict(), 448, None))
        quantised = {n: m for n, m in linears(root).items() if hasattr(m, "weight_scale")}
        finish(folder, "nvidia-modelopt", {n: decode(m) for n, m in quantised.items()})

    # As NVIDIA's converter for K3 does it: NVFP4 experts, and the attention in FP8 blocks.
    tensors, layers, decoded = load_file(SOURCE / FILE), {}, {}
    for name, module in linears(modules()).items():
        if ".experts." in name:
            codes, scale, module.weight_scale_2 = NVFP4QTensor.quantize(module.weight.data, 16)
            tensors[f"{name}.weight_scale_2"] = module.weight_scale_2
            tensors[f"{name}.input_scale"] = torch.tensor(1.0)
            layers[name] = {"quant_algo": "NVFP4", "group_size": 16}
        elif "shared_experts" not in name:
            codes, scale = FP8QTensor.quantize(module.weight.data, block_sizes={-2: 128, -1: 128})
            scale, layers[name] = scale[:, None, :, None].float(), {"quant_algo": "FP8_PB_WO"}
        else:
            continue
        module.weight, module.weight_scale = nn.Parameter(codes._quantized_data, False), scale
        tensors |= {f"{name}.weight": module.weight.data, f"{name}.weight_scale": scale}
        decoded[name] = decode(module)
    stated = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    folder = start("modelopt-mixed", convert_hf_quant_config_format(stated))
    save(folder, tensors)
    finish(folder, "nvidia-modelopt", decoded)


def quark():
    from quark.torch import kernel
    from quark.torch.quantization.config.config import QConfig
    from quark.torch.quantization.config.template import MXFP4Scheme, PTPCFP8Scheme
    from quark.torch.quantization.file2file_quantization import quantize_model_per_safetensor
    from quark.torch.utils.pack import create_pack_method

    folder, plain = HERE / "quark-mxfp4", ["lm_head", "*embed_tokens", "*mlp.gate", "*self_attn*"]
    recipe = QConfig(global_quant_config=MXFP4Scheme().config, exclude=plain)
    quantize_model_per_safetensor(str(SOURCE), recipe, str(folder), device="cpu")
    tensors, decoded = load_file(folder / FILE), {}
    for name in (key.removesuffix(".weight_scale") for key in tensors if key.endswith("_scale")):
        levels = create_pack_method("per_group", "fp4").unpack(tensors[f"{name}.weight"], False)
        scale = 2 ** (tensors[f"{name}.weight_scale"].float() - 127)
        decoded[name] = kernel.dequantize("fp4", levels, scale, None, -1, 32, "per_group")
    finish(folder, "amd-quark", decoded)

    folder, decoded = HERE / "quark-fp8-channel", {}
    recipe = QConfig(global_quant_config=PTPCFP8Scheme().config, exclude=plain)
    quantize_model_per_safetensor(str(SOURCE), recipe, str(folder), device="cpu")
    tensors = load_file(folder / FILE)
    for name in (key.removesuffix(".weight_scale") for key in tensors if key.endswith("_scale")):
        codes, scale = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
        decoded[name] = kernel.dequantize("fp8_e4m3", codes, scale, None, 0, 0, "per_channel")
    finish(folder, "amd-quark", decoded)


def without_its_models(*packages):
    """Their `__init__` imports models that today's transformers lacks, so it is not run."""
    for package in packages:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def awq():
    without_its_models("awq", "awq.models")
    import transformers.activations as activations

    activations.PytorchGELUTanh = activations.GELUTanh  # its name when AutoAWQ was written
    from awq.models._config import AwqConfig
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    root, quantiser = modules(torch.float16), AwqQuantizer.__new__(AwqQuantizer)
    vars(quantiser).update(w_bit=4, group_size=32, zero_point=True, version="gemm")
    names = linears(root)
    quantiser._apply_quant(root, names)
    folder = start("awq", AwqConfig(q_group_size=32, version="gemm").to_transformers_dict())
    save(folder, root.state_dict())
    packed = {name: root.get_submodule(name) for name in names}
    decoded = {
        n: dequantize_gemm(m.qweight, m.qzeros, m.scales, 4, 32).T for n, m in packed.items()
    }
    finish(folder, "autoawq", decoded)


def gptq():
    without_its_models("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization.gptq import GPTQ

    for name, (bits, symmetric, reordered) in {
        "gptq": (4, True, False),
        "gptq-act-order": (4, False, True),
        "gptq-3-bits": (3, False, False),
    }.items():
        root, decoded = modules(torch.float16), {}
        for path, module in linears(root).items():
            (rows, columns), solver = module.weight.shape, GPTQ(module)
            solver.quantizer.configure(bits, perchannel=True, sym=symmetric, mse=False)
            mixing = torch.eye(columns) + torch.randn(columns, columns) / (2 * columns**0.5)
            solver.add_batch(torch.randn(1, 512, columns) @ mixing, None)
            with mock.patch("torch.cuda.synchronize"):
                scale, zero, g_idx = solver.fasterquant(group_size=32, actorder=reordered)
            packed = QuantLinear(bits, 32, columns, rows, bias=False)
            packed.pack(module, scale, zero, g_idx)
            root.set_submodule(path, packed)
            decoded[path] = packed(torch.eye(columns).half()).T
        stated = {"bits": bits, "group_size": 32, "sym": symmetric, "desc_act": reordered}
        folder = start(name, stated | {"quant_method": "gptq"})
        save(folder, root.state_dict())
        finish(folder, "auto-gptq", decoded)


def gptqmodel():
    from types import SimpleNamespace

    from gptqmodel.looper.awq_processor import AWQProcessor
    from gptqmodel.nn_modules.qlinear.fp8 import TorchFP8Linear
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
    from gptqmodel.quantization.config import AWQConfig, FP8Config, GPTQConfig
    from gptqmodel.quantization.gptq import GPTQ
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def layer(kind, module, c):
        sizes = module.in_features, module.out_features
        options = {"register_buffers": True, **c.quant_linear_init_kwargs()}
        return kind(c.bits, c.group_size, c.sym, c.desc_act, *sizes, bias=False, **options)

    def as_fp8(module, c):
        packed = layer(TorchFP8Linear, module, c)
        packed.pack(module, None, None)
        return packed, packed.dequantize_weight(dtype=torch.float32).T

    def as_awq(module, c):
        rounded = AWQProcessor.pseudo_quantize_tensor(SimpleNamespace(qcfg=c), module.weight.data)
        module.weight.data, packed = rounded[0], layer(AwqTorchLinear, module, c)
        packed.pack(module, *rounded[1:])
        return packed, packed._dequantize_weight_for_inference(rounded[0], dtype=torch.half).T

    def as_gptq(module, c):
        solver, packed = GPTQ(module, c), layer(TorchLinear, module, c)
        solver.quantizer.configure(perchannel=True)
        solver.add_batch(torch.randn(1, 512, module.in_features), None)
        module.weight.data, scale, zero, g_idx, *_ = solver.quantize()
        packed.pack_original(module, scale, zero, g_idx)
        packed.post_init()
        values = packed.dequantize_weight().T.clone()
        if c.format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, c)
        return packed, values

    uneven = {"group_size": 32, "sym": False}
    for name, (pack, c) in {
        "fp8": (as_fp8, FP8Config()),
        "fp8-block": (as_fp8, FP8Config(weight_scale_method="block", weight_block_size=[32, 32])),
        "awq": (as_awq, AWQConfig(group_size=32)),
        # With two bits, some groups' zero points are 0.
        "gptq-v1": (as_gptq, GPTQConfig(bits=2, **uneven)),
        "gptq-v1-3-bits": (as_gptq, GPTQConfig(bits=3, **uneven)),
        "gptq-v2": (as_gptq, GPTQConfig(format="gptq_v2", **uneven)),
    }.items():
        root, decoded = modules(torch.float16), {}
        for path, module in linears(root).items():
            packed, decoded[path] = pack(module, c)
            root.set_submodule(path, packed)
        c.offload_to_disk_path = None
        c.meta_set_versionable(
            "quantizer", [f"gptqmodel:{importlib.metadata.version('gptqmodel')}"]
        )
        folder = start(f"gptqmodel-{name}", c.to_dict())
        save(folder, root.state_dict())
        finish(folder, "gptqmodel", decoded)


def mlx():
    import mlx.core as mx
    from mlx_lm import utils

    from kimi_ref.backends.mlx.weights import MlxWeights

    golden = kimi_ref.load(SOURCE)

    def mixed(path, module):
        bits = 6 if "down_proj" in path else 8 if "self_attn" in path else 3
        return {"bits": bits, "group_size": 32, "mode": "affine"}

    for name, (mode, choose) in {
        "mlx-affine": ("affine", None),
        "mlx-mixed-bits": ("affine", mixed),
        "mlx-mxfp4": ("mxfp4", None),
    }.items():
        network, config = utils.load_model(SOURCE)
        network, config = utils.quantize_model(network, config, 32, 4, mode, quant_predicate=choose)
        folder = start(name)
        utils.save_model(folder, network)
        utils.save_config(config, folder / "config.json")
        network.set_dtype(mx.float32)  # or it would round each product before adding the bias
        weights = MlxWeights(golden, network, folder)  # which calls mx.dequantize
        matrices = [n for n in weights if n.endswith(".weight") and len(weights.shapes[n]) == 2]
        finish(folder, "mlx-lm", {n.removesuffix(".weight"): weights[n] for n in matrices})


if __name__ == "__main__":
    for maker in sys.argv[1:] if SOURCE.exists() else ["source", *sys.argv[1:]]:
        torch.manual_seed(0)
        globals()[maker.replace("-", "_")]()
