"""Names for the leaves of a serialised pytree, as transformers' ONNX exporter spells them."""

import json
from collections.abc import Iterator
from itertools import dropwhile
from typing import Any


def _cache_tensors(context: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """transformers flattens a cache to its tensors, and keeps the attributes as the context."""
    if isinstance(context, list):
        children: Any = enumerate(context)
    elif not isinstance(context, dict):
        return
    elif (tag := context.get("_t")) in ("tensor", "sym"):
        yield path
        return
    else:
        held = context if tag is None else context.get("s" if tag == "obj" else "v", ())
        pairs = held if tag == "items" else enumerate(held)
        children = held.items() if isinstance(held, dict) else pairs
    for key, child in children:
        yield from _cache_tensors(child, (*path, key))


def _leaves(node: dict[str, Any], path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if node["type"] is None:
        yield path
        return
    children, context = node["children_spec"], None
    if node["type"] != "collections.namedtuple":
        context = json.loads(node["context"])
    if isinstance(context, dict) and "_t" in context:
        yield from _cache_tensors(context, path)
        return
    keys = context if isinstance(context, list) else range(len(children))
    for key, child in zip(keys, children, strict=True):
        yield from _leaves(child, (*path, key))


def _names(spec: str, unnamed: str) -> list[str]:
    """A leaf is named from its first key on. One with only a place is `<unnamed>_<place>`."""
    paths = _leaves(json.loads(spec)[1], ())
    keyed = (dropwhile(lambda key: not isinstance(key, str), path) for path in paths)
    return [".".join(map(str, path)) or f"{unnamed}_{n}" for n, path in enumerate(keyed)]


def input_names(spec: str) -> list[str]:
    return _names(spec, "input")


def output_names(spec: str) -> list[str]:
    return _names(spec, "output")
