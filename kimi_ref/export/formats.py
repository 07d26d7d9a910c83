"""One writer for each file format."""

import json
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from kimi_ref.errors import InputError
from kimi_ref.export.graphs import GraphModule

SIGNATURE_METHOD = "kimi_ref_signature"


def _write_pt2(graph: GraphModule, path: Path) -> None:
    program = graph.trace()
    program.example_inputs = None  # or the file would hold a whole empty cache
    torch.export.save(program, path)


def _write_onnx(graph: GraphModule, path: Path) -> None:
    from kimi_ref.export.onnx_ops import TRANSLATIONS

    program = torch.onnx.export(
        graph.trace(),
        input_names=list(graph.examples),
        output_names=graph.outputs,
        dynamic_shapes=graph.dynamic_shapes,  # only to name the axes
        custom_translation_table=TRANSLATIONS,
        verbose=False,
    )
    assert program
    program.save(path)


def _write_executorch(graph: GraphModule, path: Path) -> None:
    from executorch.exir import to_edge

    # A .pte keeps no names, so a second method returns them.
    names = json.dumps({"inputs": list(graph.examples), "outputs": graph.outputs})
    lowered = to_edge(graph.trace(), constant_methods={SIGNATURE_METHOD: names})
    with path.open("wb") as file:
        lowered.to_executorch().write_to_file(file)


class GraphFormat(NamedTuple):
    suffix: str
    write: Callable[[GraphModule, Path], None]
    modules: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ("float32",)
    max_patches: int | None = None  # the default, where memory is planned ahead


FORMATS = {
    "pt2": GraphFormat(
        ".pt2", _write_pt2, precisions=("float32", "float64", "bfloat16", "float16")
    ),
    "onnx": GraphFormat(".onnx", _write_onnx, ("onnx", "onnxscript")),
    "executorch": GraphFormat(".pte", _write_executorch, ("executorch",), max_patches=4096),
}


def get_format(name: str, precision: str) -> GraphFormat:
    if name not in FORMATS:
        raise InputError(f"format: expected one of {', '.join(FORMATS)}, got {name!r}")
    if precision not in (precisions := FORMATS[name].precisions):
        raise InputError(
            f"precision: {name} is exported in {', '.join(precisions)}, not {precision!r}"
        )
    for module in FORMATS[name].modules:
        if find_spec(module) is None:
            raise InputError(f"format {name}: needs {module}; pip install 'kimi-ref[{name}]'")
    return FORMATS[name]
