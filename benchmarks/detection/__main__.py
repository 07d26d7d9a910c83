"""Runs faulty and honest ports past the judge, and prints Markdown tables.

faults     faults that the catalogue does not list, on seeded, harsh and trained weights
targets    seven named faults that are about as small as round-off
honest     ports with the arithmetic of GPU engines
outputs    faults, known mistakes and honest ports, from five log-probabilities for each token
gradients  training steps: faults of the backward pass alone, and honest ones
catalogue  every known mistake, with its diagnosis; always on the CPU

An id that a table lists, such as h17, may be given in place of a suite to see that trial's report.
"""

import argparse
import json
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.detection.catalogue import catalogue_jobs, print_catalogue
from benchmarks.detection.faults import FAULTS
from benchmarks.detection.gradients import judged_step, print_steps, step_ids
from benchmarks.detection.models import TRAINED
from benchmarks.detection.outputs import judged_outputs, output_ids, print_outputs
from benchmarks.detection.recipes import TARGETS, recipe_of
from benchmarks.detection.runs import judged, trial
from benchmarks.detection.tables import print_faults, print_honest, print_targets
from benchmarks.detection.trials import Outcome
from kimi_ref.progress import progress

PRINTERS = {"faults": print_faults, "targets": print_targets, "honest": print_honest}
SUITES = (*PRINTERS, "outputs", "gradients", "catalogue")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suites", nargs="*", default=SUITES, help="suites or ids; by default, every suite")
    add("--seeds", type=int, help="draws of each fault and target (8), or of each mistake (5)")
    add("--honest", type=int, help="how many honest runs (1,000, and 525 in the catalogue)")
    add("--first", type=int, default=0, help="the first draw's number, to get fresh ones")
    add("--match", default="", help="only trials whose id or description holds this text")
    add("--no-trained", action="store_true", help="skip the models that come from the hub")
    add("--jobs", type=int, default=2, help="worker processes")
    add("--device", default="cpu")
    add("--keep", type=Path, help="a file of the catalogue's outcomes, to add to and resume from")
    add("--verdicts", type=Path, help="a folder for each trial's result, in a file for each suite")
    args = parser.parse_args()
    for word in set(args.suites) - set(SUITES):
        try:
            recipe_of(word)
        except ValueError as error:
            parser.error(f"{error}, or one of {', '.join(SUITES)}")
    return args


def _ids(suite: str, args: argparse.Namespace) -> Iterator[str]:
    draws = range(args.first, args.first + (args.seeds or 8))
    ids = {
        "faults": (f"f:{name}:{n}" for n in draws for name in FAULTS),
        "targets": (f"t:{name}:{n}" for name in TARGETS for n in draws),
        "honest": (f"h{args.first + n}" for n in range(args.honest or 1000)),
    }
    for trial_id in ids[suite]:
        recipe = recipe_of(trial_id)
        if args.match in f"{trial_id} {recipe}" and not (
            args.no_trained and recipe.model in TRAINED
        ):
            yield trial_id


def _run_catalogue(pool: Executor, args: argparse.Namespace) -> None:
    lines = args.keep.read_text().splitlines() if args.keep and args.keep.exists() else []
    outcomes = [Outcome(**json.loads(line)) for line in lines]
    done = {(o.model, o.seed, o.mistake or o.precision) for o in outcomes}
    jobs = catalogue_jobs(args.seeds or 5, 525 if args.honest is None else args.honest)
    wanted = [job for job in jobs if job.args not in done and args.match in str(job.args)]
    for future in progress([pool.submit(job) for job in wanted], "catalogue"):
        found = result if isinstance(result := future.result(), list) else [result]
        outcomes += found
        if args.keep:
            with args.keep.open("a") as file:
                file.writelines(json.dumps(asdict(outcome)) + "\n" for outcome in found)
    print_catalogue(outcomes)


def main() -> None:
    args = _arguments()
    torch.set_num_threads(1)  # as in the workers, so that sums are taken in the same order
    for trial_id in (word for word in args.suites if word not in SUITES):
        run = trial(trial_id, args.device)
        print(f"{trial_id}: {run.recipe}\nthe fault starts at: {run.stage}")
        print(run.judge(diagnose=True))
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for suite, show in PRINTERS.items():
            if suite in args.suites and (ids := list(_ids(suite, args))):
                running = pool.map(partial(judged, device=args.device), ids)
                show(results := list(progress(running, suite, len(ids))))
                if args.verdicts:
                    args.verdicts.mkdir(parents=True, exist_ok=True)
                    lines = (json.dumps(asdict(result)) + "\n" for result in results)
                    (args.verdicts / f"{suite}.jsonl").write_text("".join(lines))
                seconds = sum(result.seconds for result in results)
                print(f"\n{len(ids):,} trials took {seconds:.0f} CPU-seconds.", flush=True)
        if "outputs" in args.suites:
            drawn = output_ids(args.first, args.seeds or 4, args.honest or 500)
            ids = [x for x in drawn if args.match in x]
            running = pool.map(partial(judged_outputs, device=args.device), ids)
            print_outputs(list(progress(running, "outputs", len(ids))))
        if "gradients" in args.suites:
            drawn = step_ids(args.first, args.seeds or 8, args.honest or 500)
            ids = [x for x in drawn if args.match in x]
            print_steps(list(progress(pool.map(judged_step, ids), "gradients", len(ids))))
        if "catalogue" in args.suites:
            _run_catalogue(pool, args)


if __name__ == "__main__":
    main()
