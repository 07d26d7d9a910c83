"""How much of an adapter's update is still there in a merged copy.

An update that is small beside a format's step is rounded away, and what is left is then within
rounding of the merged weights. So the copy's change from the base is regressed on the update.
"""

import math
from collections.abc import Sequence

import torch

from kimi_ref.parity.port_weights.compare import Judged
from kimi_ref.parity.port_weights.faults import SIXTEEN_BITS, UNEXPLAINED, Fault
from kimi_ref.parity.port_weights.overlay import Overlay
from kimi_ref.progress import progress
from kimi_ref.weights.loading.held import row_blocks
from kimi_ref.weights.loading.loader import adapter_of

FAITHFUL = (0.9, 1.1)  # the shares between which a merge counts as one
_OF_THE_UPDATE = ("low-rank", UNEXPLAINED, "too-far")  # what a lost update looks like otherwise


def judge_merge(
    overlay: Overlay, weights: Sequence[Judged]
) -> tuple[tuple[Judged, ...], float | None]:
    """The same weights, with a fault in each that lost its update; and the share kept in all."""
    if not (adapter := adapter_of(overlay.model)):
        return tuple(weights), None
    found, totals = {x.name: x for x in weights}, torch.zeros(4, dtype=torch.float64)
    names = [name for name in adapter.updates if name in found and name in overlay.usable]
    for name in progress(names, "comparing updates"):
        if found[name].folded_with or overlay.orders.is_moved(name):
            continue  # the base's rows no longer line up with these
        sums = torch.zeros_like(totals)
        for rows in row_blocks(overlay.shape(name)):
            base = adapter.base.read(name, rows=rows)
            update, change = adapter.read(name, rows) - base, overlay.read(name, rows) - base
            products = (update * update).sum(), (update * change).sum(), (change * change).sum()
            sums += torch.stack([*products, sums.new_tensor(update.numel())])
        (size, kept, changed, count), totals = sums.tolist(), totals + sums
        if not size:
            continue
        # Five standard errors of the share, were all else in the change noise.
        share, doubt = kept / size, 5 * math.sqrt(max(0, changed - kept**2 / size) / count / size)
        fault = found[name].fault
        is_off = not FAITHFUL[0] - doubt <= share <= FAITHFUL[1] + doubt
        if is_off and (fault is None or fault.kind in _OF_THE_UPDATE):
            note = f"holds {share:.0%} of the adapter's update; merge into a finer format"
            found[name] = found[name]._replace(fault=Fault("update-lost", note))
        elif fault and fault.kind == UNEXPLAINED and found[name].distance <= 2 * SIXTEEN_BITS:
            found[name] = found[name]._replace(
                fault=None
            )  # a merge rounds the update, then the sum
    return tuple(found.values()), float(totals[1] / totals[0]) if totals[0] else None
