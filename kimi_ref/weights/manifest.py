"""`weights_manifest.json`: each release's tensor table, made from the presets and name tables.

`python -m kimi_ref.weights.manifest FILE...` writes it.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from kimi_ref.presets import RELEASES, Preset
from kimi_ref.weights.formats import Header
from kimi_ref.weights.loading.checkpoint import stored_bytes
from kimi_ref.weights.names import expert_name, is_expert_stack, parameter_shapes, stored_tensors
from kimi_ref.weights.patterns import group_names

FORMAT_VERSION = 1
_TABLE = "names, shapes and dtypes equal a published transcription of the release's tensor table"
_VERIFIED = {
    "kimi-vl": "derived from second-hand sizes and from ports; no released config or tensor "
    "table was available to check it against",
    "kimi-k2": _TABLE,
    "kimi-k2.5": _TABLE,
    "kimi-linear": _TABLE,
    "kimi-k3": f"{_TABLE}, whose names and total bytes equal Moonshot's weight index",
    "kimi-k3.1": "K3's table, plus 120 indexer tensors whose shapes and dtypes come from a "
    "third party's audit of the headers",
}


def _entry(preset: Preset) -> dict[str, Any]:
    config, moe = preset.config, preset.config.text.moe
    assert moe
    # The first expert stands for all, which spares listing half a million names.
    weights = [
        (expert_name(name, 0), shape[1:]) if is_expert_stack(name) else (name, shape)
        for name, shape in parameter_shapes(config).items()
    ]
    alike: dict[Header, list[str]] = defaultdict(list)
    for name, header in stored_tensors(config, preset.storage, weights).items():
        alike[header].append(name)
    tensors, total = [], 0
    for header, names in alike.items():
        for pattern, count in group_names(names):
            name = pattern.replace(".experts.0.", f".experts.{{0-{moe.experts - 1}}}.")
            count *= 1 if name == pattern else moe.experts
            total += count * stored_bytes(header)
            tensors.append({"name": name, **header._asdict(), "count": count})
    return {
        "repo_id": preset.repo,
        "verified": _VERIFIED[preset.release],
        "tensor_count": sum(tensor["count"] for tensor in tensors),
        "total_bytes": total,
        "tensors": sorted(tensors, key=lambda tensor: tensor["name"]),
    }


def manifest_text() -> str:
    """JSON with one line for each pattern."""
    releases = []
    for name, preset in RELEASES.items():
        entry = _entry(preset)
        rows = ",\n".join(f"        {json.dumps(tensor)}" for tensor in entry.pop("tensors"))
        facts = "".join(f'      "{key}": {json.dumps(value)},\n' for key, value in entry.items())
        releases.append(f'    "{name}": {{\n{facts}      "tensors": [\n{rows}\n      ]\n    }}')
    body = ",\n".join(releases)
    return f'{{\n  "format_version": {FORMAT_VERSION},\n  "releases": {{\n{body}\n  }}\n}}\n'


if __name__ == "__main__":
    for target in sys.argv[1:]:
        Path(target).write_text(manifest_text())
