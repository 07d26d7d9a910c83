"""Plants every known mistake in every tiny release, runs honest ports, and prints the tables."""

import argparse
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import count, islice
from multiprocessing import get_context
from operator import attrgetter
from pathlib import Path

import torch

from benchmarks.detection.trials import (
    MODELS,
    MUST_SHOW,
    Outcome,
    faulty_trials,
    honest_trial,
    mistakes_of,
)
from kimi_ref.progress import progress


def _share(outcomes: Sequence[Outcome], test: Callable[[Outcome], object]) -> str:
    hits = sum(map(bool, map(test, outcomes)))
    return f"{hits:,} of {len(outcomes):,} ({hits / max(1, len(outcomes)):.1%})"


def _row(*cells: str) -> None:
    print("|", " | ".join(cells), "|")


def _misnamed(outcome: Outcome) -> bool:
    return bool(outcome.diagnosis) and outcome.mistake not in outcome.diagnosis


def print_tables(outcomes: list[Outcome]) -> None:
    honest = [o for o in outcomes if o.mistake is None]
    faulty = [o for o in outcomes if o.effect]
    groups = {
        f"Faults in {precision} that move their stage by {side} {limit:g}": [
            o for o in faulty if o.precision == precision and o.must_show == (side == "over")
        ]
        for side in ("over", "under")
        for precision, limit in MUST_SHOW.items()
    }
    for precision in dict.fromkeys(o.precision for o in honest):
        groups[f"Honest runs in {precision}"] = [o for o in honest if o.precision == precision]
    _row("Runs that are not passed", "`kimi-ref diff`", "NMSE under 0.01", "Twice the honest error")
    _row(*["---"] * 4)
    tests = (lambda o: o.verdict != "pass", *map(attrgetter, ("nmse_fails", "twice_honest_fails")))
    for title, group in groups.items():
        _row(title, *(_share(group, test) for test in tests))
    for precision in MUST_SHOW:
        shown = [o for o in faulty if o.precision == precision and o.must_show]
        print(f"\n{precision}: at the right tap", _share(shown, attrgetter("located")))
        print("  named", _share(shown, lambda o: o.mistake in o.diagnosis))
        print("  given only other names", _share(shown, _misnamed))
        own = [o for o in faulty if o.precision == precision]
        for name in sorted({o.mistake or "" for o in own if o.verdict != "fail"}):
            runs = [o for o in own if o.mistake == name]
            largest = max(o.effect for o in runs if o.verdict != "fail")
            hidden = _share(runs, lambda o: o.verdict != "fail")
            print(f"  hidden: {name} in {hidden}, moving its stage by up to {largest:.1e}")
    idle = {o.mistake for o in outcomes if o.mistake} - {o.mistake for o in faulty}
    print("\nChanged nothing on these weights and inputs:", ", ".join(sorted(idle)) or "none")
    if used := sorted(o.budget_used for o in honest):
        median = used[len(used) // 2]
        print(f"Honest runs' share of the budget: median {median:.2f}, most {used[-1]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--honest", type=int, default=525, help="how many honest runs")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a file of outcomes, to add to and resume from")
    args = parser.parse_args()

    lines = args.keep.read_text().splitlines() if args.keep and args.keep.exists() else []
    outcomes = [Outcome(**json.loads(line)) for line in lines]
    done = {(o.model, o.seed, o.mistake or o.precision) for o in outcomes}
    precisions = ("float32", "bfloat16", "float16")
    honest = ((name, seed, p) for seed in count() for name in MODELS for p in precisions)
    jobs = [partial(honest_trial, *job) for job in islice(honest, args.honest)]
    mistakes = {name: mistakes_of(name) for name in MODELS}
    for seed in range(args.seeds):
        jobs += [partial(faulty_trials, name, seed, m) for name in MODELS for m in mistakes[name]]
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        futures = [pool.submit(job) for job in jobs if job.args not in done]
        for future in progress(futures, "trials"):
            found = result if isinstance(result := future.result(), list) else [result]
            outcomes += found
            if args.keep:
                with args.keep.open("a") as file:
                    file.writelines(json.dumps(asdict(outcome)) + "\n" for outcome in found)
    print_tables(outcomes)


if __name__ == "__main__":
    main()
