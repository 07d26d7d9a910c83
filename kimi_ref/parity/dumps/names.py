"""Name maps: a dump's own names to taps."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.files import read_json
from kimi_ref.parity.dumps.engines import ENGINES
from kimi_ref.parity.dumps.entry import Entries, Entry, SetAside, put, summed
from kimi_ref.parity.dumps.inputs import ALIASES, INPUTS
from kimi_ref.parity.dumps.metadata import VERSION_KEY, check_version
from kimi_ref.parity.dumps.training import GRAD, NO_GRAD, is_of_training, split_suffix
from kimi_ref.weights.safetensors_io import DTYPE_NAMES

Names = str | os.PathLike[str] | Mapping[str, Any]
FORMAT_VERSION = 1
MAX_WILDCARDS = 4
BY_THE_MAP = "set aside by the name map"
WILDCARD = re.compile(r"\*|\{([a-z]\w*)([+-]\d{1,6})?\}")
WHOLE_NUMBERS = INPUTS.keys() - {"inputs_embeds", "pixel_values"} | ALIASES.keys()


def _fill(template: str, found: re.Match[str]) -> str:
    stars = (text for group, text in found.groupdict().items() if group.startswith("_"))
    return WILDCARD.sub(
        lambda w: str(int(found[w[1]]) + int(w[2] or 0)) if w[1] else next(stars), template
    )


def _regex(template: str) -> re.Pattern[str]:
    pattern, end = "", 0
    for n, w in enumerate(WILDCARD.finditer(template)):
        group = rf"(?P<{w[1]}>[0-9]{{1,9}})" if w[1] else f"(?P<_{n}>.*)"
        pattern, end = pattern + re.escape(template[end : w.start()]) + group, w.end()
    return re.compile(pattern + re.escape(template[end:]))


class NameRule(NamedTuple):
    """One term of one line of a name map."""

    term: str
    regex: re.Pattern[str]
    terms: list[str]  # all that are summed
    tap: str | None  # None: set aside
    layout: str | None


def _rules(key: Any, value: Any, where: object) -> list[NameRule]:
    def refuse(cause: str) -> InputError:
        return InputError(f"{where}: {key!r}: {cause}")

    tap, layout = value, None
    if isinstance(value, Mapping) and value.keys() == {"tap", "rearrange"}:
        tap, layout = value["tap"], str(value["rearrange"])
    if not isinstance(key, str) or not isinstance(tap, str | None):
        raise refuse('expected a tap\'s name, null, or an object with "tap" and "rearrange"')
    terms = key.split(" + ")
    wildcards, *others, used = ([w[1] for w in WILDCARD.finditer(t)] for t in (*terms, tap or ""))
    numbers = list(filter(None, wildcards))
    if len(wildcards) > MAX_WILDCARDS or len(set(numbers)) < len(numbers):
        raise refuse(f"expected at most {MAX_WILDCARDS} wildcards, and no number twice")
    if any(w[2] for w in WILDCARD.finditer(key)) or any(o != wildcards for o in others):
        raise refuse("only the tap may add to a number, and all terms need the same wildcards")
    if not set(used) <= set(wildcards) or used.count(None) not in (0, wildcards.count(None)):
        raise refuse(f"{tap!r} has other wildcards")
    return [NameRule(term, _regex(term), terms, tap, layout) for term in terms]


def _lines(names: Any) -> tuple[Mapping[Any, Any], object]:
    if isinstance(names, Mapping):
        return names, "names"
    if isinstance(names, str) and names in ENGINES:
        return ENGINES[names], names
    if not isinstance(names, str | os.PathLike):
        raise InputError(f"names: expected a mapping or a JSON file, got {type(names).__name__}")
    if not (path := Path(names)).exists():
        raise InputError(f"{path}: neither a JSON file nor one of {', '.join(ENGINES)}")
    lines = read_json(path)
    check_version(path, lines.pop(VERSION_KEY, 1), FORMAT_VERSION)
    return lines, path


def _decoded(entry: Entry, tap: str) -> Entry:
    """Only its tap tells whether NumPy's 16-bit integers are numbers or the bits of bfloat16."""
    bits = entry.from_numpy and not (tap in WHOLE_NUMBERS or tap.endswith((".topk_idx", "top_ids")))

    def read() -> Tensor:
        value = entry.read()
        stored = DTYPE_NAMES.get(value.dtype)
        if bits and stored in ("I16", "U16"):
            return value.view(torch.bfloat16)
        # torch computes little with wide unsigned types.
        return value.long() if stored in ("U16", "U32", "U64") else value

    return entry._replace(read=read, from_numpy=False)


def _laid_out(entry: Entry, layout: str) -> Entry:
    from einops import EinopsError, rearrange  # the recorder needs it for nothing else

    try:
        return entry.then(lambda x: rearrange(x, layout))
    except (EinopsError, ValueError) as error:
        raise InputError(
            f"{entry.spelling}: shape {list(entry.shape)} cannot be rearranged as {layout!r}"
        ) from error


class NameMap:
    """Of the rules that match a name, the one with the most plain text applies."""

    def __init__(self, names: Names | list[Names] | None) -> None:
        rules: dict[str, NameRule] = {}
        for source in [] if names is None else names if isinstance(names, list) else [names]:
            lines, where = _lines(source)
            rules |= {r.term: r for line in lines.items() for r in _rules(*line, where)}
        self._exact = {term: rule for term, rule in rules.items() if not WILDCARD.search(term)}
        patterns = (rule for term, rule in rules.items() if term not in self._exact)
        self._patterns = sorted(patterns, key=lambda rule: -len(WILDCARD.sub("", rule.term)))

    def _match(self, name: str) -> tuple[NameRule, re.Match[str]] | None:
        for rule in [self._exact[name]] if name in self._exact else self._patterns:
            if found := rule.regex.fullmatch(name):
                return rule, found
        return None

    def sets_aside(self, name: str) -> bool:
        return bool((match := self._match(name)) and match[0].tap is None)

    def asks_for(self, name: str) -> bool:
        """Whether a rule names it, rather than only renaming a prefix."""
        match = self._match(name)
        return bool(match and match[0].tap is not None and not match[0].term.endswith("*"))

    def _follow(self, name: str, entries: Entries, renamed: Entries) -> None:
        """A tap's gradient is renamed with it. A parameter's is left for the loader's dialects."""
        (base, suffix), entry = split_suffix(name), entries[name]
        match = self._match(base) if base in entries and not is_of_training(base) else None
        if match is None:
            put(renamed, name, _decoded(entry, base) if suffix == GRAD else entry)
        elif (rule := match[0]).tap is not None and not rule.terms[1:]:
            entry = _decoded(entry, tap := _fill(rule.tap, match[1]))
            laid_out = rule.layout and suffix != NO_GRAD
            put(renamed, tap + suffix, _laid_out(entry, str(rule.layout)) if laid_out else entry)

    def apply(self, entries: Entries, set_aside: SetAside) -> Entries:
        renamed: Entries = {}
        for name, entry in entries.items():
            if is_of_training(name):
                self._follow(name, entries, renamed)
                continue
            if not (match := self._match(name)):
                put(renamed, name, _decoded(entry, name))
                continue
            rule, found = match
            terms = [_fill(term, found) for term in rule.terms] if rule.terms[1:] else [name]
            if rule.tap is None:
                set_aside[entry.spelling] = BY_THE_MAP
            elif absent := [term for term in terms if term not in entries]:
                raise InputError(f"{name}: the name map adds {absent[0]} to it, which is missing")
            elif name == terms[0]:
                tap = _fill(rule.tap, found)
                pieces = [_decoded(entries[term], tap) for term in terms]
                value = summed(pieces) if pieces[1:] else pieces[0]
                put(renamed, tap, _laid_out(value, rule.layout) if rule.layout else value)
        return renamed
