"""One writer per file format, each from a traced graph."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from kimi_ref.errors import InputError
from kimi_ref.export.graphs import GraphModule


def opt_out_of_telemetry() -> None:
    """Call before importing ONNX Runtime or OpenVINO: each reports home from its import on."""
    os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


@contextmanager
def quiet() -> Iterator[None]:
    """The toolchains warn at length about their own internals, which no user can act on."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _write_pt2(graph: GraphModule, path: Path) -> None:
    torch.export.save(graph.trace(), path)


def _write_onnx(graph: GraphModule, path: Path) -> None:
    opt_out_of_telemetry()
    program = torch.onnx.export(
        graph.trace(), input_names=list(graph.examples), output_names=graph.outputs, verbose=False
    )
    assert program
    program.save(path)


def _write_executorch(graph: GraphModule, path: Path) -> None:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    partitioner = [XnnpackPartitioner()] if os.environ.get("XNN") else None
    lowered = to_edge_transform_and_lower(graph.trace(), partitioner=partitioner)
    with path.open("wb") as file:
        lowered.to_executorch().write_to_file(file)


class Format(NamedTuple):
    suffix: str
    write: Callable[[GraphModule, Path], None]
    modules: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ("float32",)
    max_patches: int | None = None  # the default, where memory is planned ahead


FORMATS = {
    "pt2": Format(".pt2", _write_pt2, precisions=("float32", "float64", "bfloat16", "float16")),
    "onnx": Format(".onnx", _write_onnx, ("onnx", "onnxscript")),
    "executorch": Format(".pte", _write_executorch, ("executorch",), max_patches=4096),
}


def get_format(name: str) -> Format:
    if name not in FORMATS:
        raise InputError(f"format: expected one of {', '.join(FORMATS)}, got {name!r}")
    for module in FORMATS[name].modules:
        if find_spec(module) is None:
            raise InputError(f"format {name}: needs {module}; pip install 'kimi-ref[{name}]'")
    return FORMATS[name]
