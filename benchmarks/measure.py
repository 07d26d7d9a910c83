"""How the benchmarks time contenders, check that they agree and measure memory.

With one thread the clock is CPU time, which other work on the machine disturbs little. With more
it is wall time. `OMP_NUM_THREADS` sets the count.
"""

import gc
import multiprocessing
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

GB = 1e9


def clock() -> float:
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def heading(title: str) -> None:
    threads = torch.get_num_threads()
    method = "1 thread, CPU time" if threads == 1 else f"{threads} threads, wall time"
    print(f"{title} ({method}, torch {torch.__version__})", flush=True)


@torch.no_grad()
def race(contenders: Mapping[str, Callable[[], Any]], rounds: int = 5) -> dict[str, float]:
    """Each contender's best time in seconds. They take turns, so that all meet the same load."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, run in contenders.items():
            start = clock()
            run()
            best[name] = min(best[name], clock() - start)
    return best


def require_agreement(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> float:
    """The worst row's relative L2 error. A race between different answers is called off."""
    difference = (actual.double() - expected.double()).norm(dim=-1)
    error = float((difference / expected.double().norm(dim=-1)).max())
    if not error <= tolerance:
        raise SystemExit(f"{name} disagrees: relative error {error:.1e}, over {tolerance:.0e}")
    return error


def show(label: str, figure: str, ratio: str = "") -> None:
    print(f"  {label:<52}{figure:>16}  {ratio}".rstrip(), flush=True)


@torch.no_grad()
def show_profile(label: str, work: Callable[[], Any], most: int = 5) -> None:
    """The share of the time that each of torch's busiest operators takes."""
    with torch.autograd.profiler.profile() as profile:
        work()
    times = Counter({event.key: event.self_cpu_time_total for event in profile.key_averages()})
    shares = (
        f"{key.removeprefix('aten::')} {time / times.total():.0%}"
        for key, time in times.most_common(most)
    )
    print(f"  {label}: {', '.join(shares)}", flush=True)


class Cost(NamedTuple):
    result: Any
    seconds: float
    peak: int  # resident bytes of the whole process, torch included
    growth: int  # of that peak, while the work ran


def _resident(field: str) -> int:
    # Unlike getrusage's peak, Linux's own is not inherited from the parent process.
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def cost_of(work: Callable[..., Any], *args: Any) -> Cost:
    before, start = _resident("VmRSS"), clock()
    with torch.no_grad():
        result = work(*args)
    peak = _resident("VmHWM")
    return Cost(result, clock() - start, peak, peak - before)


def in_fresh_process(work: Callable[..., Any], *args: Any) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(cost_of, work, *args).result()


@torch.no_grad()
def tensor_peak(work: Callable[[], Any]) -> int:
    """The most bytes that torch held at once for this work, with its kernels' scratch space."""
    gc.collect()  # or earlier garbage, freed meanwhile, would be subtracted
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events))
