"""Golden results as float32, stored so that a copy of them cannot pass for a port's own."""

import hashlib

import torch
from torch import Tensor


def rounded_to_odd(value: Tensor) -> Tensor:
    """float64 -> float32: exact values stay, and the others take the neighbour whose last bit is 1.

    That is within one unit in the last place. A port that computes in float64 and rounds to
    nearest differs from it in half of its values, so only a copy is ever identical.
    """
    nearest = value.float()
    beyond = torch.where(value > nearest, torch.inf, -torch.inf).float()
    keep = (nearest == value) | (nearest.view(torch.int32) & 1).bool()
    return nearest.where(keep, nearest.nextafter(beyond))


def fingerprint(value: Tensor) -> str:
    """Of the values alone, whatever their shape or file."""
    return hashlib.sha256(value.float().cpu().numpy().astype("<f4").tobytes()).hexdigest()[:16]


def is_distinctive(exact: Tensor, stored: Tensor) -> bool:
    """Whether no honest run gives these very bits, as it would for an embedding."""
    return len(stored[stored != exact.float()].unique()) >= 16
