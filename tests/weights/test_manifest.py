import json
import math
import re
from importlib.resources import files
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimi_ref.presets import RELEASES
from kimi_ref.weights.manifest import manifest_text
from kimi_ref.weights.names import stored_tensors
from kimi_ref.weights.part import parse_ranges
from kimi_ref.weights.patterns import group_names

SHIPPED = files("kimi_ref") / "weights_manifest.json"
ENTRIES = json.loads(SHIPPED.read_text())["releases"]
SIZES = {"BF16": 2, "F32": 4, "I32": 4, "U8": 1, "F8_E4M3": 1}


def expand(pattern, ranges=0):
    """Every name of a pattern; with `ranges`, only that many of its ranges are spelt out."""
    pieces = re.split(r"\{(.*?)\}", pattern, maxsplit=ranges)
    choices = [map(str, parse_ranges(p)) if n % 2 else [p] for n, p in enumerate(pieces)]
    return ["".join(parts) for parts in product(*choices)]


def table(rows, ranges=0):
    return {
        name: (tuple(row["shape"]), row["dtype"])
        for row in rows
        for name in expand(row["name"], ranges)
    }


def test_the_manifest_is_fresh():
    stale = "run: python -m kimi_ref.weights.manifest weights_manifest.json"
    assert manifest_text() == SHIPPED.read_text(), stale


def test_totals_are_the_published_ones():
    counts = {name: entry["tensor_count"] for name, entry in ENTRIES.items() if name != "kimi-vl"}
    assert list(counts.values()) == [139_644, 208_550, 20_493, 497_220, 497_340]
    assert ENTRIES["kimi-k3"]["total_bytes"] == 1_560_860_324_864
    assert ENTRIES["kimi-vl"]["verified"].startswith("derived")
    for entry in ENTRIES.values():
        sizes = [t["count"] * math.prod(t["shape"]) * SIZES[t["dtype"]] for t in entry["tensors"]]
        assert sum(sizes) == entry["total_bytes"]


@pytest.mark.parametrize(
    ("release", "tables"),
    [
        ("kimi-k2", ["Kimi-K2-Instruct"]),
        ("kimi-k2.5", ["Kimi-K2.5"]),
        ("kimi-linear", ["Kimi-Linear-48B-A3B-Instruct"]),
        ("kimi-k3", ["Kimi-K3"]),
        ("kimi-k3.1", ["Kimi-K3", "Kimi-K3.1-Pro.added"]),
    ],
)
def test_the_manifest_agrees_name_by_name_with_the_released_tables(released, release, tables):
    texts = [(released / f"{name}.tensors.tsv").read_text() for name in tables]
    lines = [line.split("\t") for text in texts for line in text.splitlines()[1:]]
    rows = [{"name": name, "shape": json.loads(shape), "dtype": t} for name, shape, t, _ in lines]
    assert table(ENTRIES[release]["tensors"], ranges=1) == table(rows, ranges=1)


def test_the_manifest_lists_what_the_loader_expects():
    preset = RELEASES["kimi-vl"]
    assert table(ENTRIES["kimi-vl"]["tensors"]) == stored_tensors(preset.config, preset.storage)


@given(st.sets(st.tuples(st.integers(0, 4), st.integers(0, 4), st.sampled_from("ab"))))
def test_patterns_stand_for_exactly_their_names(places):
    names = ["proj.0", *(f"layers.{n}.experts.{e}.{leaf}" for n, e, leaf in places)]
    groups = list(group_names(names))
    assert sorted(name for pattern, _ in groups for name in expand(pattern)) == sorted(names)
    assert all(len(expand(pattern)) == count for pattern, count in groups)
