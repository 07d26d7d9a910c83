"""`torch.export` programs. Loading a .pt2 unpickles parts of it, and so can run code."""

import zipfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from kimi_ref.backends.graphs.backend import GraphBackend
from kimi_ref.backends.graphs.graph import ExportedGraph, GraphFile, Port
from kimi_ref.backends.graphs.pytrees import input_names, output_names
from kimi_ref.errors import InputError


def _register_transformers_types(path: Path) -> None:
    """A program that takes or returns one of transformers' classes loads only once it is known."""
    with zipfile.ZipFile(path) as archive:
        programs = [name for name in archive.namelist() if name.endswith("models/model.json")]
        text = "".join(archive.read(name).decode() for name in programs).replace('\\"', '"')
    if '"type": "transformers.' in text:
        if find_spec("transformers") is None:
            raise InputError(f"{path}: needs transformers; pip install 'kimi-ref[transformers]'")
        from transformers.exporters.metadata import register_treespec_types

        register_treespec_types(text)


class Pt2Graph(ExportedGraph):
    def __init__(self, file: GraphFile) -> None:
        _register_transformers_types(file.path)
        program = torch.export.load(file.path)
        self.module, (self.spec, out_spec) = program.module(), program.call_spec
        traced = {node.name: node.meta.get("val") for node in program.graph.nodes}
        arguments = [
            spec.arg
            for spec in program.graph_signature.input_specs
            if spec.kind == InputKind.USER_INPUT
        ]
        names = input_names(pytree.treespec_dumps(self.spec))
        self.inputs, self.leaves = {}, {}
        self.integers: list[str] = []
        for n, (name, argument) in enumerate(zip(names, arguments, strict=True)):
            name = argument.name if name == f"input_{n}" else name
            self.leaves[name] = getattr(argument, "value", None)  # a constant keeps its value
            if isinstance(value := traced[argument.name], Tensor):
                sizes = tuple(size if isinstance(size, int) else None for size in value.shape)
                self.inputs[name] = Port(sizes, value.dtype)
            elif isinstance(value, torch.SymInt):
                self.inputs[name] = Port((), torch.long)
                self.integers.append(name)
        self.outputs = output_names(pytree.treespec_dumps(out_spec))

    def __call__(self, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        leaves = {**self.leaves, **feed, **{name: int(feed[name]) for name in self.integers}}
        args, kwargs = pytree.tree_unflatten(leaves.values(), self.spec)
        results = pytree.tree_leaves(self.module(*args, **kwargs))
        return dict(zip(self.outputs, results, strict=True))


class Pt2Backend(GraphBackend):
    name = "pt2"
    packages = ("torch",)
    suffixes = (".pt2",)
    format = "pt2"
    graph = Pt2Graph
