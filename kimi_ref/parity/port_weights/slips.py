"""Names the converter's slip that turns the source's tensor into a suspect one."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kimi_ref.parity.port_weights.faults import CodeGrid, Fault, distance, sample_of
from kimi_ref.parity.port_weights.gains import tiles

_NEAR = 0.3  # a distance that 4-bit rounding stays within
_J_AND_16 = "nibble order: neighbouring columns are confused with columns j and j + 16"
_AWQ = "nibble order: AWQ's interleaving, 0 2 4 6 1 3 5 7, is missing or misapplied"
_ORDERS = {
    (1, 0): "nibble order: the two nibbles of each byte are swapped",
    (3, 2, 1, 0): "byte order: the bytes of each int32 are in reverse order",
    (7, 6, 5, 4, 3, 2, 1, 0): "nibble order: the nibbles of each int32 are in reverse order",
    (0, 2, 4, 6, 1, 3, 5, 7): _AWQ,
    (0, 4, 1, 5, 2, 6, 3, 7): _AWQ,
    tuple(torch.arange(32).view(2, 16).T.flatten().tolist()): _J_AND_16,
    tuple(torch.arange(32).view(16, 2).T.flatten().tolist()): _J_AND_16,
}


def likeness(port: Tensor, source: Tensor) -> Tensor:
    """The cosine of their signs, along the last axis. Wrong scales leave it near 1."""
    return torch.cosine_similarity(port.sign(), source.sign(), dim=-1)


def _code_order(port: Tensor, source: Tensor) -> Fault | None:
    """Codes that were unpacked in the wrong order, so that one shuffle repeats along an axis."""
    for axis, ours, theirs in ("columns", source, port), ("rows", source.T, port.T):
        for period in 2, 4, 8, 32:
            if ours.shape[1] % period or ours.numel() < 32 * period:
                continue
            a, b = (sample_of(x).sign().reshape(-1, period) for x in (theirs, ours))
            best, found = ((a - a.mean(0)).T @ b / len(a)).max(1)
            order = tuple(found.tolist())
            if best.min() < 0.3 or sorted(order) != list(range(period)) or found.diff().min() > 0:
                continue
            if order in _ORDERS:
                return Fault("nibble-order", _ORDERS[order])
            if period < min(32, ours.shape[1]):
                shuffle = " ".join(map(str, order))
                return Fault("nibble-order", f"nibble order: each {period} {axis} run {shuffle}")
    return None


def _rows_are_permuted(port: Tensor, source: Tensor) -> bool:
    if port.shape[1] < 8:
        return False
    port, source = port[:: math.ceil(len(port) / 128), :256], source[:, :256]
    nearest = source[torch.cdist(port, source).argmin(1)]
    in_place = source[:: math.ceil(len(source) / 128)]
    return distance(port, nearest) < min(_NEAR, distance(port, in_place) / 3)


def _misplaced(port: Tensor, source: Tensor) -> Fault | None:
    transposed = source.T.reshape(source.shape)
    alike = [
        float(likeness(sample_of(port).flatten(), sample_of(x).flatten()))
        for x in (source, transposed)
    ]
    if alike[1] > max(0.7, alike[0] + 0.2):
        return Fault("transposed", "transposed")
    if alike[0] < -0.6:
        note = "signed codes are confused with offset ones, as in a zero point of 0 for 8"
        return Fault("zero-point", note)
    if fault := _code_order(port, source):
        return fault
    for axis, theirs, ours in ("rows", port, source), ("columns", port.T, source.T):
        if _rows_are_permuted(theirs, ours):
            return Fault("permuted", f"its {axis} are permuted")
    return None


def _scale_grids(x: Tensor, blocks: list[tuple[int, int]]) -> Iterator[Tensor]:
    """The logarithm of each block's largest value, which its scale follows."""
    for block in blocks:
        largest = tiles(x.abs(), *map(min, block, x.shape)).amax((1, 3))
        yield largest.clamp(min=1e-30).log()


def _wrong_scales(port: Tensor, source: Tensor, grid: CodeGrid | None) -> Fault | None:
    """The codes are right. Says which scales are not, by finding where the port's came from."""
    for axis, name in (0, "columns"), (1, "rows"):
        gains = ((port * source).sum(axis, True) / source.square().sum(axis, True)).nan_to_num(1)
        explains = distance(gains * source, port) < 0.9 * distance(source, port)
        by_run = tiles(port * source, 1, 16).sum(3) / tiles(source.square(), 1, 16).sum(3)
        rest = (tiles(port, 1, 16) - by_run.nan_to_num(1)[..., None] * tiles(source, 1, 16)).norm()
        widespread = ((gains - 1).abs() > 0.02).double().mean() > 0.5
        if explains and widespread and (port - gains * source).norm() < 1.15 * rest:
            note = f"its {name} have the wrong scales, and no neighbouring weight undoes them"
            return Fault("channel-scales", note)
    blocks = [grid.block] if grid else [(1, 16), (1, 32), (1, 64), (1, 128), (128, 128)]
    for theirs, ours in zip(_scale_grids(port, blocks), _scale_grids(source, blocks), strict=True):
        for moved in ours.T.reshape(ours.shape), ours.reshape(ours.shape[::-1]).T:
            if (theirs - moved).std(correction=0) < 0.6 * (theirs - ours).std(correction=0):
                return Fault("scale-grid", "its grid of scales is transposed")
    return None


def _wrong_gain(gain: float, source: Tensor, partner: Tensor | None) -> Fault:
    times = f"the source times {gain:.4g}"
    if not 1 / 50 < abs(gain) < 50:
        return Fault("inverted-scale", f"{times}: its global scale is inverted, or left out")
    if partner is not None and abs(gain * source.abs().max() / partner.abs().max() - 1) < 0.01:
        return Fault("shared-scale", f"{times}: gate and up share the global scale of the other")
    if gain > 0 and partner is not None:
        return Fault("gain", f"{times}: a wrong global scale, perhaps one shared by gate and up")
    return Fault("gain", f"{times}: a wrong global scale" if gain > 0 else times)


def name_slip(
    fault: Fault, port: Tensor, source: Tensor, grid: CodeGrid | None, partner: Tensor | None
) -> Fault:
    """A more telling description than `fault`, if a known slip fits.

    Args:
        partner: the source's up, for a gate, or its gate, for an up.
    """
    if port.numel() > 1 and (port == port.flatten()[0]).all():
        value = float(port.flatten()[0])
        return Fault("constant", f"every value is {value:z.4g}: re-initialised, or never loaded")
    if port.ndim == 1:
        near = min(_NEAR, distance(port, source) / 3) / 30
        same = distance(port.sort().values, source.sort().values) < near
        return Fault("permuted", "permuted") if same else fault
    if fault.gain is not None:
        return _wrong_gain(fault.gain, source, partner)
    port, source = port.flatten(1), source.flatten(1)
    if source.any() and not 1 / 50 < port.norm() / source.norm() < 50:
        return Fault("inverted-scale", "far out of scale: its scales are inverted, or left out")
    if found := _misplaced(port, source):
        return found
    right_codes = likeness(sample_of(port).flatten(), sample_of(source).flatten()) > 0.7
    if fault.kind == "scale-grid" or (right_codes and fault.kind != "zero-point"):
        return _wrong_scales(port, source, grid) or fault
    return fault
