"""ONNX Runtime, on its CPU provider."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kimi_ref.backends.graphs.backend import GraphBackend
from kimi_ref.backends.graphs.graph import ExportedGraph, GraphFile, Port


class OnnxGraph(ExportedGraph):
    def __init__(self, file: GraphFile) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # in case it was imported before the opt-out
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # errors are raised; they need not be printed as well
        self.session = onnxruntime.InferenceSession(file.path, options, ["CPUExecutionProvider"])
        self.inputs = {
            port.name: Port(
                tuple(size if isinstance(size, int) else None for size in port.shape) or None,
                getattr(torch, port.type.removeprefix("tensor(").removesuffix(")")),
            )
            for port in self.session.get_inputs()
        }
        self.outputs = [port.name for port in self.session.get_outputs()]

    def __call__(self, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        results = self.session.run(None, {name: value.numpy() for name, value in feed.items()})
        return dict(zip(self.outputs, map(torch.from_numpy, results), strict=True))


class OnnxBackend(GraphBackend):
    name = "onnx"
    packages = ("onnxruntime",)
    suffixes = (".onnx",)
    format = "onnx"
    graph = OnnxGraph
