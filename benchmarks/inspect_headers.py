"""`kimi-ref inspect` on all of K3's header entries, beside safetensors merely listing them.

The shards are sparse files: real headers, and holes for 1.56 TB of data.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import show
from kimi_ref.presets import RELEASES
from kimi_ref.weights.loading.checkpoint import many_names
from kimi_ref.weights.names import stored_tensors
from kimi_ref.weights.writing.writer import config_document, plan_shards, write_index, write_shard

LISTING = """
import pathlib, sys, safetensors
for path in pathlib.Path(sys.argv[1]).glob("*.safetensors"):
    with safetensors.safe_open(path, "pt") as file:
        parts = map(file.get_slice, file.keys())
        [(part.get_shape(), part.get_dtype()) for part in parts]
"""


@many_names()
def write_hollow_k3(folder: Path) -> int:
    preset = RELEASES["kimi-k3"]
    table = stored_tensors(preset.config, preset.storage)
    shards = plan_shards(table, 2**35)
    for name, headers in shards.items():
        write_shard(folder / name, headers, blocks=[])
    write_index(folder, shards)
    (folder / "config.json").write_text(json.dumps(config_document(preset.config, "mxfp4")))
    return len(table)


def cpu_seconds(*arguments: str, status: int = 0) -> float:
    """Of a new process, imports included."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode != status:
        raise SystemExit(done.stdout + done.stderr)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(f"inspect on {write_hollow_k3(Path(folder)):,} entries (CPU time of a new process)")
        inspect = "-m", "kimi_ref", "inspect", folder
        peer = cpu_seconds("-c", LISTING, folder)
        show("safetensors, listing them", f"{peer:.1f} s")
        seconds = {"a sound checkpoint": cpu_seconds(*inspect)}
        config = Path(folder) / "config.json"
        document = json.loads(config.read_text())
        document["text_config"]["moe_intermediate_size"] //= 2
        config.write_text(json.dumps(document))
        seconds["every expert misshapen"] = cpu_seconds(*inspect, status=1)
    for label, taken in seconds.items():
        show(label, f"{taken:.1f} s", f"{taken / peer:.1f}x")


if __name__ == "__main__":
    main()
