"""The loss that a training step should have taken: the mean cross-entropy of its labelled tokens.

Token t is scored on the label of the token after it in its own sequence. Declared losses are added:

    balance-loss, sequence-balance-loss    c E sum_e f_e P_e for each router, as in DeepSeek-V3
    z-loss                                 c (log sum exp logits)^2 for each labelled token

f_e is expert e's share of the choices, and P_e its mean share of the scores. Both are taken within
each micro-batch, or within each sequence, and the results are averaged.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.precision import upcast
from kimi_ref.parity.arithmetic.declarations import MEAN_OF_MEANS
from kimi_ref.parity.dumps import MalformedTensor
from kimi_ref.parity.dumps.entry import Entries
from kimi_ref.parity.dumps.training import GRAD, LABELS, LOSS, MICRO_BATCHES
from kimi_ref.parity.report.results import Explanation
from kimi_ref.parity.run.case import Case, at_tokens

LOSS_SCALE = 128  # from here up, a factor is taken for float16's loss scaling


def _shifted(case: Case, labels: Tensor) -> Tensor:
    assert case.rows
    return labels.gather(1, case.rows.after.clamp(min=0)).masked_fill(case.rows.after < 0, -1)


def _mean_of_means(counted: Tensor, groups: Tensor) -> Tensor:
    sizes = torch.bincount(groups[counted], minlength=int(groups.max()) + 1).double()
    return counted / sizes[groups].clamp(min=1) / (sizes > 0).sum().clamp(min=1)


@dataclass(frozen=True)
class Objective:
    """Its tensors are [B, T]."""

    case: Case
    labels: Tensor  # as given, before any shift
    targets: Tensor  # the id that each token is scored on; negative for none
    micro_batch: Tensor
    averaged_in: Tensor  # groups of tokens, whose means are averaged
    coefficients: Mapping[str, float]  # of the declared losses
    theirs: float = 0.0  # the dump's loss, times `scale`
    scale: float | None = 1.0  # by which the trainer multiplied it; None for some power of two
    gain: float = 1.0  # a mistake's

    @classmethod
    def of(
        cls, case: Case, labels: Tensor, shifted: bool, declared: Mapping[str, float], sizes: Tensor
    ) -> "Objective":
        """`labels` has one for each id, and `sizes` counts each micro-batch's ids."""
        assert case.rows
        labels = at_tokens(case, labels, -1)
        targets = (labels if shifted else _shifted(case, labels)).masked_fill(~case.rows.real, -1)
        numbers = torch.arange(len(sizes)).repeat_interleave(sizes.cpu())
        batch = at_tokens(case, numbers, 0).cummax(1).values
        return cls(case, labels, targets, batch, batch * (MEAN_OF_MEANS in declared), declared)

    def of_logits(self, logits: Tensor, narrow: bool = False) -> Tensor:
        """`narrow` keeps 16-bit logits as they are, as some trainers do."""
        logits, counted = logits if narrow else upcast(logits), self.targets >= 0
        each = F.cross_entropy(logits[counted], self.targets[counted], reduction="none")
        if z := self.coefficients.get("z-loss"):
            each = each + z * logits[counted].logsumexp(-1).square()
        weights = _mean_of_means(counted, self.averaged_in)[counted]
        return self.gain * (upcast(each) * weights.to(upcast(each))).sum()

    def scale_of(self, loss: float) -> float:
        if self.scale is None and loss > 0 and 0 < self.theirs < math.inf:
            return 2.0 ** round(math.log2(self.theirs / loss))
        return self.scale or 1.0

    def of_router(self, scores: Tensor, chosen: Tensor) -> Tensor:
        """scores [B * T, E]; chosen [B * T, k]"""
        rows, total = self.case.rows, scores.new_zeros(())
        assert rows
        shares = scores / scores.sum(-1, keepdim=True)
        taken = torch.zeros_like(scores).scatter(1, chosen, 1 / chosen.shape[1])
        kinds = {"balance-loss": self.micro_batch, "sequence-balance-loss": rows.owners}
        for name in kinds.keys() & self.coefficients.keys():
            groups = [
                (rows.real & (kinds[name] == n)).flatten() for n in kinds[name][rows.real].unique()
            ]
            each = torch.stack([taken[x].mean(0) @ shares[x].mean(0) for x in groups])
            total = total + self.coefficients[name] * scores.shape[1] * each.mean()
        return total

    def mistaken(self) -> Iterator[tuple[Explanation, "Objective"]]:
        rows, count = self.case.rows, int((self.targets >= 0).sum())
        assert rows
        labels, ids = self.labels, self.case.inputs.get("input_ids")
        unmasked = labels if ids is None else at_tokens(self.case, ids, -1)
        batches = int(self.micro_batch.max()) + 1
        found = {
            "labels-not-shifted": (
                "Score each token on the label of the token after it.",
                replace(self, targets=labels.masked_fill(~rows.real, -1)),
            ),
            "labels-shifted-twice": (
                "Shift the labels once: in the data or in the loss, not in both.",
                replace(self, targets=_shifted(self.case, self.targets)),
            ),
            "loss-crosses-sequences": (
                "Mask the label of each sequence's first token, which padding or another "
                "document comes before.",
                replace(self, targets=F.pad(labels[:, 1:], (0, 1), value=-1)),
            ),
            "loss-mask-ignored": (
                "Leave out the tokens whose label is negative.",
                replace(self, targets=_shifted(self.case, unmasked.masked_fill(~rows.real, -1))),
            ),
            "loss-mean-of-micro-batches": (
                "Divide by the labelled tokens of the whole step, not of each micro-batch or "
                f"rank; or declare {MEAN_OF_MEANS}.",
                replace(self, averaged_in=self.micro_batch),
            ),
            "loss-mean-of-sequences": (
                "Divide by the labelled tokens of the whole step, not of each sequence.",
                replace(self, averaged_in=rows.owners),
            ),
            "loss-not-divided-among-micro-batches": (
                "Divide each micro-batch's sum by the labelled tokens of the whole step.",
                replace(self, averaged_in=self.micro_batch, gain=batches),
            ),
            "loss-summed": ("Divide by the number of labelled tokens.", replace(self, gain=count)),
            "loss-counts-masked-tokens": (
                "Divide by the number of labelled tokens, not of all tokens.",
                replace(self, gain=count / labels.numel()),
            ),
        }
        tried = [self]
        for name, (fix, other) in found.items():
            if not any(map(other._is_like, tried)):  # some are alike on a batch of one, say
                tried.append(other)
                yield Explanation(name=name, fix=fix), other

    def _is_like(self, other: "Objective") -> bool:
        ours, theirs = (
            x.gain * _mean_of_means(x.targets >= 0, x.averaged_in) for x in (self, other)
        )
        return ours.allclose(theirs) and self.targets.clamp(min=-1).equal(
            other.targets.clamp(min=-1)
        )


def _whole_numbers(entries: Entries, name: str) -> Tensor:
    if (value := entries[name].read()).is_floating_point() or not value.numel():
        raise MalformedTensor(name, f"expected whole numbers, got {value.dtype}")
    return value.flatten().long()


def objective_of(
    case: Case, entries: Entries, vocabulary: int, declared: Mapping[str, float]
) -> Objective | None:
    """None unless the dump has both labels and a loss that the backward pass started from."""
    name = next((name for name in reversed(LABELS) if name in entries), None)
    if not name or LOSS not in entries or not case.rows or case.logit_positions is not None:
        return None
    given = case.inputs.get("input_ids", case.rows.real)
    labels, losses = _whole_numbers(entries, name), entries[LOSS].read().double().flatten()
    if len(labels) != given.numel() or labels.max() >= vocabulary:
        raise MalformedTensor(name, f"expected {list(given.shape)} ids, or -100 for no label")
    sizes = torch.tensor([len(labels)])
    sizes = _whole_numbers(entries, MICRO_BATCHES) if MICRO_BATCHES in entries else sizes
    if sizes.sum() != len(labels) or sizes.min() < 1:
        raise MalformedTensor(MICRO_BATCHES, f"must be positive and add up to {len(labels)} ids")
    factors = torch.ones_like(losses)
    factors = entries[LOSS + GRAD].read().double().flatten() if LOSS + GRAD in entries else factors
    if factors.shape != losses.shape:
        raise MalformedTensor(LOSS + GRAD, f"expected {len(losses)} values, as loss has")
    if not factors.any():
        return None
    # One micro-batch may be any share of its step. Several are a whole step, so their factors may
    # hold nothing but their shares and a loss scale.
    share = abs(float(factors[0]))  # a negative factor climbs the loss, and is no share
    scale = share if len(sizes) == 1 else None if factors.sum() >= LOSS_SCALE else 1.0
    objective = Objective.of(case, labels, name != LABELS[0], declared, sizes)
    return replace(objective, theirs=float(factors @ losses), scale=scale)
