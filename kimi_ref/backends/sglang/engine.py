"""SGLang's ranks, each in a process of its own, since it builds one scheduler in a process."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch

from kimi_ref.backends.serving import stand_ins
from kimi_ref.backends.serving.loopback import keep_on_loopback
from kimi_ref.backends.serving.worker import Setup, raised_at
from kimi_ref.backends.serving.workload import Workload
from kimi_ref.parity.dumps.dump import open_dump
from kimi_ref.parity.dumps.writer import TraceWriter

# A layer sums these over the ranks only after they have returned.
BRANCHES = (".self_attn", ".mlp", ".block_sparse_moe")

_rank: Any = None  # in a rank's process


def _build(number: int, setup: Setup, drafts: int, store: Path) -> dict[str, int]:
    from kimi_ref.backends.sglang.rank import SGLangRank

    global _rank
    _rank = SGLangRank(setup, drafts, number, store)
    return _rank.sizes()


def _serve(number: int, workload: Workload, traces: list[Path]) -> dict[str, int]:
    return _rank.serve(workload, traces[number])


def _in_rank(task: Callable[..., Any], *arguments: Any) -> tuple[Any, set[str]]:
    try:
        return task(*arguments), stand_ins.USED
    except Exception as error:
        vars(error)["raised_at"] = raised_at(error)  # its traceback stays in this process
        raise


def _merge(traces: list[Path], merged: Path) -> None:
    first, *others = ranks = [open_dump(trace) for trace in traces]
    partial = (
        name
        for name in first
        if name.endswith(BRANCHES) and not all(torch.equal(first[name], o[name]) for o in others)
    )
    TraceWriter(merged).write(open_dump(ranks, shards=dict.fromkeys(partial, "sum")))


class SGLangEngine:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._ranks = setup, list[ProcessPoolExecutor]()
        if setup.interpreted:
            from kimi_ref.backends.sglang.without_gpu import prepare_scheduler

            prepare_scheduler()
            for module in ("kimi_ref.backends.sglang.rank", "sglang.srt.models.registry"):
                import_module(module)  # once, for all the processes that are forked from this
            import_module("sglang.srt.model_executor.model_runner")
        self._start(drafts=0)

    def _start(self, drafts: int) -> None:
        """Speculation is set up as the scheduler is built."""
        for rank in self._ranks:
            rank.shutdown()
        context = get_context("fork" if self._setup.interpreted else "spawn")
        self._ranks = [
            ProcessPoolExecutor(1, context, keep_on_loopback) for _ in range(self._setup.ranks)
        ]
        self._drafts = drafts
        self.sizes = self._on_every_rank(_build, self._setup, drafts, Path(mkdtemp(), "store"))

    def _on_every_rank(self, task: Callable[..., Any], *arguments: Any) -> dict[str, int]:
        started = [rank.submit(_in_rank, task, n, *arguments) for n, rank in enumerate(self._ranks)]
        for ended in as_completed(started):  # the others wait for ever on a rank that raised
            stand_ins.USED.update(ended.result()[1])
        return started[0].result()[0]

    def serve(self, workload: Workload, trace: Path) -> dict[str, int]:
        if workload.drafts != self._drafts:
            self._start(workload.drafts)
        traces = [trace.with_stem(f"rank{n}") for n in range(len(self._ranks))]
        events = self._on_every_rank(_serve, workload, traces)
        _merge(traces, trace)
        return events
