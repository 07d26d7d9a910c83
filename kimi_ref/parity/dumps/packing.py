"""Documents that share a row, in each form that trainers use, as one row with `cu_seqlens`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.errors import InputError

_PER_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")


def numbered_mask(mask: Tensor) -> Tensor | None:
    """A mask [B, 1, T, T] of queries by keys, as [B, T]: each token's document, and 0 on padding.

    None if it is anything but causal attention within consecutive documents.
    """
    if mask.ndim not in (3, 4) or mask.shape[-1] != mask.shape[-2]:
        return None
    heads = mask.detach().cpu().reshape(len(mask), -1, *mask.shape[-2:])
    heads = heads == 0 if (heads < 0).any() else heads != 0  # it is added to the scores, or selects
    visible = heads[:, 0]
    # Padding is hidden from itself, or shown every key so that its softmax is defined.
    real = visible.diagonal(dim1=1, dim2=2) & ~visible.triu(1).any(2)
    numbers = (real & ~visible.tril(-1).any(2)).cumsum(1) * real
    causal = (numbers[:, :, None] == numbers[:, None]).tril()
    fits = (heads == causal[:, None]).all(3).all(1) | ~real
    shares_keys = numbers.amax(1) < real.sum(1)  # or else no token would attend to another
    return numbers if fits.all() and shares_keys.any() else None


def _changes(name: str, numbers: Tensor, real: Tensor) -> Tensor:
    """[B, T] true where a token's document is not that of the token before it."""
    starts = torch.zeros_like(real)
    for row, (own, kept) in enumerate(zip(numbers, real, strict=True)):
        if len(own[kept].unique_consecutive()) > len(own[kept].unique()):
            raise InputError(f"{name}: the tokens of a document are not consecutive in row {row}")
        starts[row, kept.nonzero()[1:, 0]] = own[kept].diff() != 0
    return starts


def _starts(inputs: dict[str, Tensor], real: Tensor, by_positions: bool) -> dict[str, Tensor]:
    """For each input that says so, [B, T] true where another document starts within a row."""
    found: dict[str, Tensor] = {
        name: _changes(name, inputs[name], real)
        for name in ("attention_mask", "sequence_ids")
        if name in inputs and inputs[name].shape == real.shape
    }
    found = {name: starts for name, starts in found.items() if starts.any()}
    positions = inputs.get("position_ids")
    if found or "cu_seqlens" in inputs or positions is None or not by_positions:
        return found
    if positions.shape[1] != real.shape[1] and len(real) == 1 and real.all():
        real = torch.ones_like(positions, dtype=torch.bool)  # they count inserted media too
    if positions.shape not in (real.shape, real[:1].shape):
        return {}
    starts = (positions == 0) & real & (real.cumsum(1) > 1)
    # Positions that are all 0 are a mistake, and not documents of one token each.
    return {"position_ids": starts} if starts.any() and (positions * real).any() else {}


def _bounds(starts: Tensor) -> Tensor:
    """Over all the rows laid end to end, each of which also starts a document."""
    flat = F.pad(starts[:, 1:], (1, 0), value=True).flatten()
    return F.pad(flat.nonzero()[:, 0], (0, 1), value=len(flat))


def _given_bounds(given: Tensor, real: Tensor) -> Tensor:
    """Collators fill `cu_seqlens` up with negative numbers, and may count no padding in it."""
    given, tokens = given[given >= 0], real.flatten().nonzero()[:, 0]
    if not len(given) or not 0 < given.max() == len(tokens) < real.numel():
        return given
    starts = torch.zeros_like(real)
    starts.view(-1)[tokens[given[given < len(tokens)]]] = True
    return _bounds(starts & (real.cumsum(1) > 1))


def packed(inputs: dict[str, Tensor], source: str, by_positions: bool) -> dict[str, Tensor]:
    """The same run with its packing, if any, said by `cu_seqlens` alone.

    Args:
        source: the input that holds the tokens.
        by_positions: whether positions that start again at 0 start another document.
    """
    batch, length = inputs[source].shape[:2]
    inputs = {name: x if x.is_floating_point() else x.cpu() for name, x in inputs.items()}
    real = (inputs.get("attention_mask", torch.ones(batch, length)) != 0).contiguous()
    bounds = {name: _bounds(x) for name, x in _starts(inputs, real, by_positions).items()}
    if "cu_seqlens" in inputs:
        bounds["cu_seqlens"] = _given_bounds(inputs["cu_seqlens"], real)
    inputs.pop("sequence_ids", None)
    if "attention_mask" in inputs:
        inputs["attention_mask"] = real.long()
    if not bounds:
        return inputs
    tokens = real.flatten().nonzero()[:, 0]
    *others, last = (torch.bucketize(tokens, x, right=True).diff() != 0 for x in bounds.values())
    if not all(map(last.equal, others)):
        raise InputError(f"{' and '.join(bounds)}: disagree on where the documents start")
    inputs["cu_seqlens"] = edges = list(bounds.values())[-1]
    if batch == 1 or not torch.isin(torch.arange(batch + 1) * length, edges).all():
        return inputs
    for name in inputs.keys() & _PER_TOKEN:
        inputs[name] = inputs[name].expand(batch, *inputs[name].shape[1:]).flatten(0, 1)[None]
    if (kept := inputs.get("logit_positions")) is not None:
        if len(kept) not in (1, batch) or not -length <= kept.min() <= kept.max() < length:
            raise InputError(f"logit_positions: expected positions among {length} tokens")
        rows = torch.arange(batch)[:, None] * length
        inputs["logit_positions"] = (kept % length + rows).view(1, -1)
    return inputs
