"""OpenVINO, on the CPU. It runs its own .xml files and ONNX."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kimi_ref.backends.graphs.backend import GraphBackend
from kimi_ref.backends.graphs.graph import ExportedGraph, GraphFile, Port

# A state is named after the input and the output that it replaced, joined.
_STATE = re.compile(r"(input\..+)(output\..+)")


def _name(port: Any, unnamed: str) -> str:
    """A tensor also takes the names of the nodes that were fused into it, which have no dots."""
    return max(
        sorted(port.get_names()), key=lambda name: ("." in name, "_" in name), default=unnamed
    )


def _port(shape: Any, element: Any) -> Port:
    dtype = torch.from_numpy(np.empty(0, element.to_dtype())).dtype
    if shape.rank.is_dynamic:
        return Port(None, dtype)
    return Port(tuple(size.get_length() if size.is_static else None for size in shape), dtype)


def _as_traced(port: Port, traced: Sequence[int] | None) -> Port:
    """OpenVINO's converter leaves every axis open, even one that the trace fixed at a size of 1.

    Where nothing says what was traced, it is taken to be one sequence and one token a step.
    """
    if not port.shape or any(port.shape):
        return port
    sizes = traced or [1] * len(port.shape)
    return Port(tuple(1 if size == 1 else None for size in sizes), port.dtype)


class OpenVinoGraph(ExportedGraph):
    """The states of a stateful graph are presented as the inputs and outputs that they were."""

    def __init__(self, file: GraphFile) -> None:
        import openvino

        core = openvino.Core()
        steps = openvino.preprocess.PrePostProcessor(model := core.read_model(file.path))
        for side, ports in ((steps.input, model.inputs), (steps.output, model.outputs)):
            for n, port in enumerate(ports):
                if port.get_element_type() == openvino.Type.bf16:  # which NumPy lacks
                    side(n).tensor().set_element_type(openvino.Type.f32)
        model = steps.build()

        self.ports = [_name(port, f"input_{n}") for n, port in enumerate(model.inputs)]
        self.results = [_name(port, f"output_{n}") for n, port in enumerate(model.outputs)]
        self.inputs, self.outputs, self.states = {}, list(self.results), {}
        for name, port in zip(self.ports, model.inputs, strict=True):
            stated = _port(port.get_partial_shape(), port.get_element_type())
            if file.path.suffix == ".xml":
                stated = _as_traced(stated, file.traced_shapes.get(name))
            if name != "beam_idx":
                self.inputs[name] = stated
        for info in (variable.get_info() for variable in model.get_variables()):
            pair = _STATE.fullmatch(state := info.variable_id)
            before, after = self.states[state] = pair.groups() if pair else (state, state)
            self.inputs[before] = _port(info.data_shape, info.data_type)
            self.outputs.append(after)

        settings = {
            # Left alone, it drops to bfloat16 where the processor has it, and quantises.
            "INFERENCE_PRECISION_HINT": "f32",
            "KV_CACHE_PRECISION": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
            "INFERENCE_NUM_THREADS": str(torch.get_num_threads()),
        }
        self.request = core.compile_model(model, "CPU", settings).create_infer_request()

    def __call__(self, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        import openvino

        arrays = {name: value.numpy() for name, value in feed.items()}
        states = self.request.query_state()
        for state in states:
            state.state = openvino.Tensor(arrays[self.states[state.name][0]])
        if "beam_idx" in self.ports:  # every row continues itself
            arrays["beam_idx"] = np.arange(len(arrays[self.ports[0]]), dtype=np.int32)
        results = self.request.infer([arrays[name] for name in self.ports]).to_tuple()
        outputs = dict(zip(self.results, results, strict=True))
        outputs |= {self.states[state.name][1]: state.state.data.copy() for state in states}
        return {name: torch.from_numpy(value) for name, value in outputs.items()}


class OpenVinoBackend(GraphBackend):
    name = "openvino"
    packages = ("openvino",)
    suffixes = (".xml",)
    format = "onnx"
    graph = OpenVinoGraph

    @classmethod
    def readable(cls) -> tuple[str, ...]:
        return ".xml", ".onnx"
