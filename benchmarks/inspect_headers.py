"""`kimi-ref inspect` on all of K3's header entries, beside safetensors merely listing them.

The shards are sparse files: real headers, and holes for 1.56 TB of data.
Run: python benchmarks/inspect_headers.py
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kimi_ref.presets import RELEASES
from kimi_ref.weights.checkpoint import stored_bytes
from kimi_ref.weights.names import stored_tensors
from kimi_ref.weights.writer import config_document, plan_shards, write_index, write_shard

TARGET_SECONDS = 10
LISTING = """
import pathlib, sys, safetensors
for path in pathlib.Path(sys.argv[1]).glob("*.safetensors"):
    with safetensors.safe_open(path, "pt") as file:
        parts = map(file.get_slice, file.keys())
        [(part.get_shape(), part.get_dtype()) for part in parts]
"""


def write_hollow_k3(folder: Path) -> int:
    preset = RELEASES["kimi-k3"]
    table = stored_tensors(preset.config, preset.storage)
    shards = plan_shards(table, 2**35)
    for name, headers in shards.items():
        write_shard(folder / name, headers, blocks=[])
    write_index(folder, shards, sum(map(stored_bytes, table.values())))
    (folder / "config.json").write_text(json.dumps(config_document(preset.config, "mxfp4")))
    return len(table)


def timed(what: str, *arguments: str, status: int = 0) -> float:
    """A new process's CPU seconds, imports included."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    after, wall = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter() - start
    assert done.returncode == status, done.stdout + done.stderr
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(f"{what:32}{cpu:5.1f} s of CPU, {wall:5.1f} s in all")
    return cpu


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        print(f"{write_hollow_k3(Path(folder)):,} entries")
        inspect = "-m", "kimi_ref", "inspect", folder
        peer = timed("safetensors, listing them", "-c", LISTING, folder)
        sound = timed("inspect", *inspect)
        config = Path(folder) / "config.json"
        document = json.loads(config.read_text())
        document["text_config"]["moe_intermediate_size"] //= 2
        config.write_text(json.dumps(document))
        broken = timed("inspect, every expert misshapen", *inspect, status=1)
    print(f"inspect takes {sound / peer:.1f}x the listing; the target is {TARGET_SECONDS} s")
    return int(max(sound, broken) > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
