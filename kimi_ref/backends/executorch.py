"""ExecuTorch programs, through its Python runtime."""

import json
from collections.abc import Mapping

import torch
from torch import Tensor

from kimi_ref.backends.graphs.backend import GraphBackend
from kimi_ref.backends.graphs.graph import ExportedGraph, GraphFile, Port
from kimi_ref.export.formats import SIGNATURE_METHOD


class ExecuTorchGraph(ExportedGraph):
    bounded = True  # memory is planned for the largest input

    def __init__(self, file: GraphFile) -> None:
        from executorch.exir.scalar_type import ScalarType
        from executorch.exir.tensor import get_scalar_type
        from executorch.runtime import Runtime, Verification

        verification = Verification.InternalConsistency
        self.program = Runtime.get().load_program(file.path, verification=verification)
        if SIGNATURE_METHOD in self.program.method_names:
            (names,) = self.program.load_method(SIGNATURE_METHOD).execute([])
            file = GraphFile(file.path, **json.loads(names))
        self.method = self.program.load_method("forward")
        meta = self.method.metadata
        self.names = file.inputs or [f"input_{n}" for n in range(meta.num_inputs())]
        # The runtime has no strings: a string's place takes None.
        self.constants = {k: None if isinstance(v, str) else v for k, v in file.constants.items()}
        self.inputs = {}
        for n, name in zip(range(meta.num_inputs()), self.names, strict=True):
            if name not in self.constants:
                tensor = meta.input_tensor_meta(n)
                dtype: torch.dtype = get_scalar_type(ScalarType(tensor.dtype()))
                self.inputs[name] = Port(tuple(tensor.sizes()), dtype)
        self.outputs = list(file.outputs or (f"output_{n}" for n in range(meta.num_outputs())))

    def __call__(self, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        given = {**self.constants, **feed}
        results = self.method.execute([given[name] for name in self.names])
        # The inputs that it changed come first.
        return dict(zip(self.outputs, results[-len(self.outputs) :], strict=True))


class ExecuTorchBackend(GraphBackend):
    name = "executorch"
    packages = ("executorch",)
    suffixes = (".pte",)
    format = "executorch"
    graph = ExecuTorchGraph
