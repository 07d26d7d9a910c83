"""What can reach a tap, given which other taps the dump holds and so overwrites."""

from collections.abc import Iterable

from kimi_ref.parity.judge.aligning import AlignedDump
from kimi_ref.parity.taps.table import BRANCHES, Tap
from kimi_ref.parity.taps.units import reads_embedding, state_taps


def carries_stream(tap: Tap) -> bool:
    """Whether what follows the tap is computed from it."""
    return tap.kind in ("output", "input") and tap.rows != "ids"


def has_untapped_branch(dump: AlignedDump, unit: int) -> bool:
    in_layer = dump.units[unit].kind in ("block", "layer")
    return in_layer and sum(tap.is_branch for tap in dump.held_in[unit]) < 2


def stage_taps(dump: AlignedDump, tap: Tap, first_unit: int) -> list[Tap]:
    """The model's taps since the last one that the dump holds on the stream, this one included."""
    stage = [tap]
    for other in map(dump.in_order.__getitem__, reversed(range(dump.order[tap.name]))):
        if (other.name in dump.taps and carries_stream(other)) or other.unit < first_unit:
            break
        if dump.case.grids or dump.units[other.unit].half == "text":
            stage.append(other)
    return stage[::-1]


def known_before(dump: AlignedDump, branch: str, tap: Tap) -> Tap | None:
    """A branch's tap, if the dump holds it and the branch has ended before `tap`."""
    held = dump.taps.get(branch)
    ended = held and dump.order[branch] < dump.order[tap.name] and not tap.module.startswith(branch)
    return held if ended else None


def sealed_branch(dump: AlignedDump, tap: Tap) -> str | None:
    """The decoder's branch that a tap lies in, if the dump also holds what that branch reads."""
    unit = dump.units[tap.unit]
    if unit.kind != "layer" or tap.module == (layer := unit.paths[0]):
        return None
    name = tap.module.removeprefix(f"{layer}.").partition(".")[0]
    norm = "input_layernorm" if name == "self_attn" else "post_attention_layernorm"
    inputs = (f"{layer}.{norm}", f"{layer}.{name}.input")
    sealed = name in BRANCHES and _held_before(dump, inputs, dump.order[tap.name])
    return f"{layer}.{name}" if sealed else None


def untapped_state(dump: AlignedDump, unit: int, tap: Tap) -> list[str]:
    """The taps of the state before a unit that the dump lacks, if that state reaches `tap`."""
    normed = tap.rows == "logits" and dump.units[-1].paths[-2] in dump.taps
    if normed or sealed_branch(dump, tap):
        return []
    needed = state_taps(dump.model.config, unit, lambda _: True, own=False) or []
    has_own_input = f"{dump.units[unit].paths[0]}.input" in dump.taps
    needed = needed[has_own_input:]
    if dump.case.prompt and reads_embedding(dump.model.config, dump.units[unit]):
        # The first block holds the tower's result, and so its round-off.
        first = f"{dump.model.text_prefix}model.layers.0.input"
        features = (x.output for x in dump.units if x.kind == "projector")
        needed += [] if dump.taps.keys() & {"inputs_embeds", *features} else [first]
    return [name for name in needed if name not in dump.taps]


def _held_before(dump: AlignedDump, names: Iterable[str], end: int) -> bool:
    return any(name in dump.taps and dump.order[name] < end for name in names)


def open_choices(dump: AlignedDump, units: range, tap: Tap | None = None) -> list[Tap]:
    """The choices in `units` that the dump doesn't give, and whose effect can still reach `tap`.

    Without a tap: those whose effect can reach beyond the units.
    """
    end = dump.order[tap.name] if tap else len(dump.order)
    size, found = dump.model.config.text.block_size, []
    for site in (site for unit in units for site in dump.choices_in[unit]):
        if site.name in dump.taps or dump.order[site.name] > end:
            continue
        covers = [site.name.rsplit(".", 2)[0]]  # taps that overwrite all that the choice changed
        for unit in dump.units[site.unit : units.stop]:
            if size and unit.number % size == 0 and len(covers) > 1:
                break  # it has been pushed on the stack of attention residuals
            covers += [unit.paths[0]] if unit.kind == "layer" else []
        if not _held_before(dump, covers, end):
            found.append(site)
    return found


def stays_in_its_token(dump: AlignedDump, site: Tap, tap: Tap) -> bool:
    """Whether no attention can have carried a choice's effect to later tokens before `tap`."""
    end = dump.order[tap.name]
    for unit in dump.units[site.unit + 1 : tap.unit + 1]:
        attention = f"{unit.paths[0]}.self_attn"
        cuts = [f"{unit.paths[0]}.input_layernorm", f"{attention}.input", attention]
        mixes = unit.kind == "layer" and dump.order[f"{attention}.input"] < end
        if mixes and not _held_before(dump, cuts, end):
            return False
    return True
