"""Mistakes in K3.1's choice of keys."""

from collections.abc import Callable

import torch
from torch import Tensor

from kimi_ref.common.attention import Visible
from kimi_ref.common.precision import upcast
from kimi_ref.fast.attention import query_blocks
from kimi_ref.parity.mistakes.catalogue import Site, mistake
from kimi_ref.parity.run.edits import change_arguments, replace_forward, watch_arguments
from kimi_ref.text.indexer import Indexer, index_scores, top_keys
from kimi_ref.text.mla import MLA


def _rescore(site: Site, score: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
    op = site.module.choose

    def choose(q: Tensor, keys: Tensor, weights: Tensor, visible: Visible) -> Tensor:
        blocks = [
            top_keys(
                score(q[:, rows], keys, weights[:, rows]), visible(rows), op.constants["top_k"]
            )
            for rows in query_blocks(q.shape[1], keys.shape[0] * keys.shape[1] * q.shape[2])
        ]
        return torch.cat(blocks, dim=1)

    op.score = score  # the judge measures margins with it
    replace_forward(op, choose)


def _linear_scores(q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    return index_scores(q, keys, weights) - index_scores(-q, keys, weights)


@mistake(MLA, "Attend only to the keys that the indexer keeps.", when=lambda s: s.module.indexer)
def indexer_ignored(site: Site) -> None:
    arguments = watch_arguments(site.module.indexer)
    change_arguments(site.module.core, visible=lambda _: arguments.visible)


@mistake(Indexer, "Apply ReLU to each head's index score before weighing the heads.")
def indexer_relu_dropped(site: Site) -> None:
    _rescore(site, _linear_scores)


@mistake(Indexer, "Apply ReLU to each head's score, not to the weighted sum of heads.")
def indexer_relu_after_sum(site: Site) -> None:
    _rescore(site, lambda *args: _linear_scores(*args).relu())


@mistake(Indexer, "Weigh the index heads by weights_proj x.")
def indexer_head_weights_dropped(site: Site) -> None:
    change_arguments(site.module.choose, head_weights=torch.ones_like)


@mistake(Indexer, "Use the head weights as they are; they may be negative.")
def indexer_head_weights_softmax(site: Site) -> None:
    change_arguments(site.module.choose, head_weights=lambda w: upcast(w).softmax(-1))


@mistake(Indexer, "View wq_b's output as [heads, width], head-major.")
def indexer_query_width_major(site: Site) -> None:
    change_arguments(site.module.choose, q=lambda q: q.flatten(2).unflatten(2, (-1, q.shape[2])).mT)


@mistake(Indexer, "Keep the keys with the best scores; nothing, not the first token, is forced.")
def indexer_forces_first_key(site: Site) -> None:
    def score(q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
        scores = index_scores(q, keys, weights)
        return torch.cat([scores.abs().amax(-1, keepdim=True) * 2, scores[..., 1:]], dim=-1)

    _rescore(site, score)
