"""The source's weights in a port's order of experts and of neurons.

Experts may be renumbered together with their router's rows and biases, and an MLP's neurons in all
its matrices together. Neither changes the function. Pruning is the same with some experts left out.
"""

import re
from collections.abc import Callable, Container
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.weights.loading.held import Held, row_blocks
from kimi_ref.weights.names import weight_shape

_ROUTED = re.compile(r"(.*\.(?:mlp|block_sparse_moe))\.(?:gate\.|experts\.(\d+)(\..*))")
_IN_MLP = re.compile(r"(.*)\.(gate_proj|up_proj|down_proj|w[123]|fc[01])\.(weight|bias)")
# The weights whose rows are the neurons, then the one whose columns are.
_MLPS = [
    ("gate_proj.weight", "up_proj.weight", "down_proj.weight"),
    ("w1.weight", "w3.weight", "w2.weight"),
    ("fc0.weight", "fc0.bias", "fc1.weight"),
]
_ALIKE = 0.6  # a cosine that two bits keep, and that two different neurons do not reach
_OPENING = 512  # values by which a row is recognised


def _units(rows: Tensor) -> Tensor:
    return F.normalize(rows.float().nan_to_num(0, 0, 0), dim=1)


def _matched(port: Tensor, source: Tensor) -> Tensor | None:
    """For each of the port's rows, the source's that it is; None unless each has its own."""
    port, source, order = _units(port), _units(source), torch.arange(len(port))
    in_place = (port * source[: len(port)]).sum(1)
    for rows in (in_place < 0.9999).nonzero()[:, 0].split(1024):
        best, found = (port[rows] @ source.T).max(1)
        if ((best < _ALIKE) & port[rows].any(1)).any():
            return None
        order[rows] = found.where(best > in_place[rows], rows)
    return order if len(order.unique()) == len(order) else None


class Orders:
    """`port` reads some rows of one of the `usable` weights. `config` is the port's."""

    def __init__(
        self,
        held: Held,
        port: Callable[[str, slice], Tensor],
        usable: Container[str],
        config: Config,
    ) -> None:
        self.held, self.port, self.usable, self.config = held, port, usable, config
        self.experts: dict[str, list[int]] = {}  # by MoE: the source's number of each of the port's
        self.neurons: dict[str, tuple[int, Tensor]] = {}  # by weight: their axis, and the same
        self._tried: set[str] = set()
        self._whole = lru_cache(1)(lambda name: held.read(name, torch.float32))

    def source(self, name: str, rows: slice, dtype: torch.dtype = torch.float64) -> Tensor:
        axis, order = self.neurons.get(name, (None, None))
        if (routed := self.experts and _ROUTED.match(name)) and routed[1] in self.experts:
            numbers = self.experts[routed[1]]
            if routed[2] is None:
                return self.held.read(name, dtype)[numbers[rows]]
            name = f"{routed[1]}.experts.{numbers[int(routed[2])]}{routed[3]}"
        if axis == 0 and order is not None:
            return self._whole(name)[order[rows]].to(dtype)
        values = self.held.read(name, dtype, rows)
        return values if order is None else values[:, order]

    def _openings(self, name: str, axis: int = 0) -> list[Tensor]:
        """The start of each of the port's rows or columns, and of the source's."""
        sides = (self.port, self.source)
        if axis:
            return [read(name, slice(_OPENING)).T for read in sides]
        blocks = list(row_blocks(weight_shape(name, self.config)))
        return [torch.cat([read(name, x)[:, :_OPENING].float() for x in blocks]) for read in sides]

    def match_experts(self, moe: str) -> None:
        """By the router's rows. Unless some are pruned, a moved expert must bear the match out."""
        ours, theirs = self.held.model.config.text.moe, self.config.text.moe
        assert ours and theirs
        router, is_pruned = f"{moe}.gate.weight", theirs.experts < ours.experts
        order = None
        if router in self.usable:
            order = _matched(self.port(router, slice(None)), self.held.read(router))
        if is_pruned:  # what matches nothing is then judged against the source's first experts
            self.experts[moe] = list(range(theirs.experts)) if order is None else order.tolist()
        if order is None:
            return
        moved = (order != torch.arange(len(order))).nonzero()[:, 0].tolist()
        groups = (order // (ours.experts // ours.groups)).view(ours.groups, -1)
        keeps_groups = ours.top_groups == ours.groups or bool((groups == groups[:, :1]).all())
        if not keeps_groups:
            self.experts |= {moe: list(range(theirs.experts))} if is_pruned else {}
        elif moved and not is_pruned:
            self.experts[moe] = order.tolist()
            gates = [f"{moe}.experts.{moved[0]}.{names[0]}" for names in _MLPS]
            present = [name for name in gates if name in self.usable]
            if not present or _matched(*self._openings(present[0])) is None:
                del self.experts[moe]

    def match_neurons(self, name: str) -> bool:
        """Whether the MLP that has this weight turns out to have its neurons in another order."""
        if not (found := _IN_MLP.fullmatch(name)) or found[1] in self._tried:
            return False
        self._tried.add(found[1])
        mlp = next((x for x in _MLPS if f"{found[2]}.{found[3]}" in x), ())
        names = [f"{found[1]}.{weight}" for weight in mlp]
        matrices = [name for name in names if name.endswith("weight")]
        if not matrices or not all(name in self.usable for name in matrices):
            return False
        axes = {name: int(name == names[-1]) for name in names}
        order = _matched(*self._openings(matrices[0]))
        if order is None or not (moved := order != torch.arange(len(order))).any():
            return False
        for other in matrices[1:]:
            port, source = map(_units, self._openings(other, axes[other]))
            if (port * source[order]).sum(1)[moved].median() < _ALIKE:
                return False
        self.neurons |= {name: (axis, order) for name, axis in axes.items()}
        return True

    def is_moved(self, name: str) -> bool:
        routed = _ROUTED.match(name)
        return name in self.neurons or bool(routed and routed[1] in self.experts)
