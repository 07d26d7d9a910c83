"""OpenVINO, on the CPU. It runs its own .xml files and ONNX."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from kimi_ref.backends.graphs.backend import GraphBackend
from kimi_ref.backends.graphs.graph import Graph, GraphFile, Port
from kimi_ref.errors import InputError
from kimi_ref.export.formats import opt_out_of_telemetry

__all__ = ["OpenVinoBackend"]


class OpenVinoGraph(Graph):
    def __init__(self, file: GraphFile) -> None:
        opt_out_of_telemetry()
        import openvino

        core = openvino.Core()
        model = core.read_model(file.path)
        if model.get_variables():
            raise InputError(
                f"{file.path}: cannot supply the cache, which the graph keeps as its own state; "
                "export it with stateful=False"
            )
        self.inputs = {}
        for port in model.inputs:
            shape = port.get_partial_shape()
            sizes = None
            if shape.rank.is_static:
                sizes = tuple(size.get_length() if size.is_static else None for size in shape)
            dtype = torch.from_numpy(np.empty(0, port.get_element_type().to_dtype())).dtype
            self.inputs[_name(port.get_names(), file.inputs)] = Port(sizes, dtype)
        self.outputs = [
            _name(port.get_names() or {f"output_{n}"}, file.outputs)
            for n, port in enumerate(model.outputs)
        ]
        # Left alone, it drops to bfloat16 on the processors that have it.
        settings = {"INFERENCE_PRECISION_HINT": "f32"}
        settings["INFERENCE_NUM_THREADS"] = str(torch.get_num_threads())
        self.request = core.compile_model(model, "CPU", settings).create_infer_request()

    def __call__(self, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        results = self.request.infer([value.numpy() for value in feed.values()]).to_tuple()
        return dict(zip(self.outputs, map(torch.from_numpy, results), strict=True))


def _name(names, known):
    return min(names)


class OpenVinoBackend(GraphBackend):
    name = "openvino"
    packages = ("openvino",)
    suffixes = (".xml",)
    format = "onnx"
    graph = OpenVinoGraph

    @classmethod
    def readable(cls) -> tuple[str, ...]:
        return ".xml", ".onnx"
