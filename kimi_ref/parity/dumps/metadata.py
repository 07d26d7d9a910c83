"""What a trace file says beside its tensors: its version, and notes on the run."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.entry import SetAside

FORMAT_VERSION = 1
VERSION_KEY = "format_version"
# Safetensors' own name for it. In a .npz or .pt file, it is the key of a string of JSON.
METADATA = "__metadata__"
AUTOCAST = "autocast"  # the one declaration that the recorder can see for itself
IN_16_BIT_STEPS = "16-bit log-probabilities"  # as llama.cpp's base file holds them
# Stands in for an older file while it is recorded again, so that a crash leaves no stale pass.
UNFINISHED = "a recording was started here, and did not finish"


def check_version(path: object, version: object, newest: int) -> None:
    if not (whole := re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", str(version))):
        raise InputError(f"{path}: {VERSION_KEY} must be a whole number, got {version!r}")
    if int(whole[1]) > newest:
        raise InputError(
            f"{path}: is in format version {version}, and this kimi-ref reads up to {newest}; "
            "upgrade it"
        )


def _strings(path: object, key: str, text: object) -> dict[str, str]:
    try:
        found = json.loads(str(text))
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict) or not all(isinstance(value, str) for value in found.values()):
        raise InputError(f"{path}: {key} must be a JSON object of strings")
    return found


@dataclass
class Notes:
    """What is known of a run beside its tensors."""

    set_aside: SetAside = field(default_factory=dict)
    # An input -> how a later call of the run contradicts an earlier one, if no tensor shows that.
    contradictions: dict[str, str] = field(default_factory=dict)
    declared: dict[str, str] = field(default_factory=dict)  # a declaration -> what showed it

    def update(self, other: "Notes") -> None:
        for key, notes in vars(self).items():
            notes.update(getattr(other, key))

    def read(self, path: object, metadata: object) -> None:
        """Check a file's version, and add its notes to these."""
        keys = metadata if isinstance(metadata, Mapping) else _strings(path, METADATA, metadata)
        check_version(path, keys.get(VERSION_KEY, 1), FORMAT_VERSION)
        for key, notes in vars(self).items():
            notes.update(_strings(path, key, keys.get(key, "{}")))

    def metadata(self) -> dict[str, str]:
        listed = {key: json.dumps(notes) for key, notes in vars(self).items() if notes}
        return {VERSION_KEY: str(FORMAT_VERSION), **listed}
