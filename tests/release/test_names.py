"""Every public name, argument and flag of a release is still there. More may have been added."""

import dataclasses

import pytest

import kimi_ref
from kimi_ref.backends import backend_names, get_backend
from kimi_ref.parity.mistakes import MISTAKES
from kimi_ref.testing import MECHANISM_NAMES, choices, golden
from tests.release import pins
from tests.release.pins import each, each_with

BY_POSITION = ("positional_only", "positional_or_keyword")
BY_NAME = ("positional_or_keyword", "keyword_only")


def broken_calls(old, new):
    """Why some call that fits the parameters `old` would fail, or mean more or less, with `new`."""
    named = {name: (kind, default) for name, kind, *default in new}
    positional = [name for name, kind, *_ in new if kind in BY_POSITION]
    kept = set()
    for place, (name, kind, *default) in enumerate(old):
        if kind.startswith("var_"):
            if kind not in [kind for _, kind, *_ in new]:
                yield f"{name} is gone"
            continue
        now = positional[place] if kind in BY_POSITION and place < len(positional) else None
        if kind in BY_POSITION and (now is None or (kind in BY_NAME and now != name)):
            yield f"{name} has left position {place}"
        elif kind in BY_NAME and named.get(name, [None])[0] not in BY_NAME:
            yield f"{name} is no longer a keyword"
        else:
            kept.add(now or name)
            if default:
                yield from pins.differences(default, named[now or name][1], f"{name}'s default")
    for name, (kind, default) in named.items():
        if name not in kept and not default and not kind.startswith("var_"):
            yield f"{name} is newly required"


@pytest.mark.parametrize(
    ("later", "broken"),
    [
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a=0, b=1, c=2, d=3, **more: 0, False),
        (lambda x, b=1, *, c=2: 0, True),
        (lambda a, d=3, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, /, b=1, *, c=2: 0, True),
        (lambda a, b, *, c=2: 0, True),
        (lambda a, b=1, *, c=3: 0, True),
        (lambda a, b=1: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
    ],
)
def test_only_additions_count_as_compatible(later, broken):
    old = pins.parameters(lambda a, b=1, *, c=2: 0)
    assert any(broken_calls(old, pins.parameters(later))) == broken


@each("api.json")
def test_import_path_with_its_arguments_and_attributes(folder, name, pinned):
    value = pins.find(name)
    if "parameters" in pinned:
        assert list(broken_calls(pinned["parameters"], pins.parameters(value))) == []
    if "attributes" in pinned:
        assert set(pinned["attributes"]) <= {*dir(value), *pins.attributes(value)}
    if pinned.get("dataclass"):
        assert dataclasses.is_dataclass(value)


@each("commands.json")
def test_flags_are_accepted(folder, name, pinned, tmp_path):
    """The parser would exit. Past it, the missing source is reported as bad input."""
    for flag in ["", *pinned["flags"]]:
        words = f"{name} {pinned['required']} {flag}".split()
        status, output = pins.command(*(tmp_path / "x" if w == "MISSING" else w for w in words))
        assert status == 2 and isinstance(output["error"], str), flag


@each_with("names.json")
def test_mistakes(folder):
    pinned = pins.read(folder / "names.json")
    assert set(pinned["mistakes"]) <= set(MISTAKES)
    assert all(MISTAKES[name].name == name and MISTAKES[name].fix for name in pinned["mistakes"])
    assert all(MISTAKES[name].constant for name in pinned["mistakes with a constant"])


@each_with("names.json")
def test_mechanisms_keep_their_choices_and_the_order_of_their_arguments(folder):
    pinned = pins.read(folder / "names.json")
    for name, parameters in pinned["kernels"].items():
        assert name in MECHANISM_NAMES
        assert set(pinned["choices"][name]) <= set(choices(name)), name
        assert list(broken_calls(parameters, pins.parameters(golden(name)))) == [], name


@each_with("names.json")
def test_backends_keep_their_suffixes_releases_and_deviations(folder):
    for name, pinned in pins.read(folder / "names.json")["backends"].items():
        backend = get_backend(name)
        assert name in backend_names() and backend.name == name
        assert set(pinned["suffixes"]) <= set(backend.suffixes)
        assert not backend.releases or set() < set(pinned["releases"]) <= set(backend.releases)
        assert set(pinned["deviations"]) <= {deviation.name for deviation in backend.deviations}


@each("settings.json")
def test_setting(folder, name, pinned):
    model = kimi_ref.load("kimi-k3.1-tiny", device="meta", **{name: pinned["value"]})
    assert pins.differences(pinned["config"], pins.plain(model.config)) == []
    setting = f"{name}={str(pinned['value']).lower()}"
    assert pins.command("taps", "kimi-k2-tiny", "--set", setting)[0] == 0


@each("taps.json")
def test_taps_keep_their_names_and_shapes(folder, name, pinned):
    listed = {tap["name"]: tap for tap in pins.command("taps", f"{name}-tiny")[1]["taps"]}
    for tap, (shape, standard) in pinned.items():
        assert listed[tap]["shape"] == shape, tap
        assert listed[tap]["standard"] or not standard, tap
