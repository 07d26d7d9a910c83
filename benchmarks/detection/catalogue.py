"""The catalogue suite: every known mistake in every tiny release, beside two simple baselines."""

from functools import partial
from itertools import count, islice
from operator import attrgetter

from benchmarks.detection.tables import print_row, share
from benchmarks.detection.trials import (
    MODELS,
    MUST_SHOW,
    Outcome,
    faulty_trials,
    honest_trial,
    mistakes_of,
)


def catalogue_jobs(seeds: int, honest_runs: int) -> list[partial]:
    """The honest runs show how often each baseline raises a false alarm."""
    precisions = ("float32", "bfloat16", "float16")
    honest = ((name, seed, p) for seed in count() for name in MODELS for p in precisions)
    jobs = [partial(honest_trial, *job) for job in islice(honest, honest_runs)]
    mistakes = {name: mistakes_of(name) for name in MODELS}
    for seed in range(seeds):
        jobs += [partial(faulty_trials, name, seed, m) for name in MODELS for m in mistakes[name]]
    return jobs


def _misnamed(outcome: Outcome) -> bool:
    return bool(outcome.diagnosis) and outcome.mistake not in outcome.diagnosis


def print_catalogue(outcomes: list[Outcome]) -> None:
    print("\n## The catalogue's mistakes\n")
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
    print_row(
        "Runs that are not passed", "`kimi-ref diff`", "NMSE under 0.01", "Twice the honest error"
    )
    print_row(*["---"] * 4)
    tests = (lambda o: o.verdict != "pass", *map(attrgetter, ("nmse_fails", "twice_honest_fails")))
    for title, group in groups.items():
        print_row(title, *(share(group, test) for test in tests))
    for precision in MUST_SHOW:
        shown = [o for o in faulty if o.precision == precision and o.must_show]
        print(f"\n{precision}: at the right tap", share(shown, attrgetter("located")))
        print("  named", share(shown, lambda o: o.mistake in o.diagnosis))
        print("  given only other names", share(shown, _misnamed))
        own = [o for o in faulty if o.precision == precision]
        for name in sorted({o.mistake or "" for o in own if o.verdict != "fail"}):
            runs = [o for o in own if o.mistake == name]
            largest = max(o.effect for o in runs if o.verdict != "fail")
            hidden = share(runs, lambda o: o.verdict != "fail")
            print(f"  hidden: {name} in {hidden}, moving its stage by up to {largest:.1e}")
    idle = {o.mistake for o in outcomes if o.mistake} - {o.mistake for o in faulty}
    print("\nChanged nothing on these weights and inputs:", ", ".join(sorted(idle)) or "none")
    if used := sorted(o.budget_used for o in honest):
        median = used[len(used) // 2]
        print(f"Honest runs' share of the budget: median {median:.2f}, most {used[-1]:.2f}")
