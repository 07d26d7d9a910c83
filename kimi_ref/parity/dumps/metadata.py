"""What a trace file says beside its tensors: its version, and the names that were set aside."""

import json
import re
from collections.abc import Mapping

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.entry import SetAside

FORMAT_VERSION = 1
VERSION_KEY, SET_ASIDE_KEY = "format_version", "set_aside"
# Safetensors' own name for it. In a .npz or .pt file, it is the key of a string of JSON.
METADATA = "__metadata__"


def check_version(path: object, version: object, newest: int) -> None:
    if not (whole := re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", str(version))):
        raise InputError(f"{path}: {VERSION_KEY} must be a whole number, got {version!r}")
    if int(whole[1]) > newest:
        raise InputError(
            f"{path}: is in format version {version}, and this kimi-ref reads up to {newest}; "
            "upgrade it"
        )


def metadata_of(set_aside: Mapping[str, str]) -> dict[str, str]:
    listed = {SET_ASIDE_KEY: json.dumps(dict(set_aside))} if set_aside else {}
    return {VERSION_KEY: str(FORMAT_VERSION), **listed}


def _strings(path: object, key: str, text: object) -> dict[str, str]:
    try:
        found = json.loads(str(text))
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict) or not all(isinstance(value, str) for value in found.values()):
        raise InputError(f"{path}: {key} must be a JSON object of strings")
    return found


def read_metadata(path: object, metadata: object) -> SetAside:
    """Check a file's version, and return the names that it sets aside."""
    fields = metadata if isinstance(metadata, Mapping) else _strings(path, METADATA, metadata)
    check_version(path, fields.get(VERSION_KEY, 1), FORMAT_VERSION)
    return _strings(path, SET_ASIDE_KEY, fields.get(SET_ASIDE_KEY, "{}"))
