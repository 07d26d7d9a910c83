"""Refuses the shapes that would otherwise broadcast silently, or fail far from their cause."""

import torch
from torch import Tensor

from kimi_ref.config import InputError


def check_shapes(axes: str, **tensors: Tensor | None) -> None:
    """As in `check_shapes("*D ED", x=x, weight=weight)`: a letter has one size throughout, a digit
    is a size, and a star stands for any leading axes."""
    if torch.compiler.is_exporting():  # comparing sizes would pin them in the graph
        return
    sizes: dict[str, int] = {}
    for (name, x), pattern in zip(tensors.items(), axes.split(), strict=True):
        if not isinstance(x, Tensor):  # absent, or experts that are fetched one by one
            continue
        letters = pattern.lstrip("*")
        shape = x.shape if letters == pattern else x.shape[-len(letters) :]
        found = dict(zip(letters, shape, strict=False)) | sizes
        if list(shape) != [int(a) if a.isdigit() else found.get(a) for a in letters]:
            shown = (f"{a}={sizes[a]}" if a in sizes else a.replace("*", "...") for a in pattern)
            raise InputError(f"{name}: expected shape [{', '.join(shown)}], got {list(x.shape)}")
        sizes = {a: size for a, size in found.items() if a.isalpha()}
