"""Repo ids, through the real huggingface_hub and a small hub served from a folder."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kimi_ref.weights.loading.checkpoint import INDEX
from kimi_ref.weights.writing.writer import write_checkpoint

pytestmark = pytest.mark.parity
COMMIT = "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repo, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        file, code = self.server.folder / name, None
        if repo != "/owner/name":
            code = "RepoNotFound"
        elif revision not in ("main", "v1", COMMIT):
            code = "RevisionNotFound"
        elif not file.is_file():
            code = "EntryNotFound"
        if status := self.server.outages.get(name):
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return name, b""
        body = b"" if code else file.read_bytes()
        self.send_response(404 if code else 200)
        self.send_header(
            *(("X-Error-Code", code) if code else ("ETag", hashlib.sha1(body).hexdigest()))
        )
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return name, body

    def do_GET(self):
        name, body = self.do_HEAD()
        self.server.fetched.append(name)
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fetched, server.outages = tmp_path / "repo", [], {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def client(hub, script, offline=False):
    """A new process, since huggingface_hub reads its endpoint once, on import."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(hub.folder.parent / "home"),
        "HF_HUB_OFFLINE": str(int(offline)),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "no_proxy": "127.0.0.1",
    }
    start = f"import kimi_ref, pytest, torch\nlocal = kimi_ref.load({str(hub.folder)!r})\n"
    done = subprocess.run(
        [sys.executable, "-c", start + script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_only_the_shards_that_are_used_are_fetched_and_their_size_is_given(hub, recorded):
    write_checkpoint(recorded("kimi-k3"), hub.folder, shard_bytes=300_000)
    (hub.folder / "modeling.py").write_text("raise SystemExit")
    shards = json.loads((hub.folder / INDEX).read_text())["weight_map"]
    layer = shards["language_model.model.layers.0.input_layernorm.weight"]
    embedding = shards["language_model.model.embed_tokens.weight"]
    said = client(hub, "kimi_ref.load('owner/name', layers='0')")
    assert hub.fetched == ["config.json", INDEX, layer]
    assert f"fetching 1 shard, {(hub.folder / layer).stat().st_size / 1000:.1f}kB" in said

    compare = """
ids, tap = torch.tensor([[3, 4]]), "language_model.model.layers.0"
model = kimi_ref.load("owner/name@v1", layers="0")
torch.testing.assert_close(*(kimi_ref.trace(m, input_ids=ids)[tap] for m in (model, local)))
"""
    client(hub, compare)
    assert hub.fetched[3:] == [embedding]
    uncached = (
        "with pytest.raises(kimi_ref.InputError, match='owner/name'): kimi_ref.load('owner/name')"
    )
    assert "fetching" not in client(hub, compare + uncached, offline=True)


def test_a_repo_of_one_file_and_repos_that_cannot_be_had(hub, recorded):
    write_checkpoint(recorded("kimi-linear"), hub.folder)
    script = """
import shutil, unittest.mock
with unittest.mock.patch("shutil.disk_usage", return_value=shutil.disk_usage(".")._replace(free=9)):
    with pytest.raises(kimi_ref.InputError, match="needs 1 shard.* are free"):
        kimi_ref.load("owner/name")
assert torch.equal(kimi_ref.load("owner/name").head.weight, local.head.weight)
dump = kimi_ref.trace(local, input_ids=torch.tensor([[3, 4]]))
assert kimi_ref.diff(local, dump, weights="owner/name").verdict == "pass"
for source, cause in [("owner/other", "Repository Not Found"), ("owner/name@v9", "Revision Not")]:
    with pytest.raises(kimi_ref.InputError, match=cause):
        kimi_ref.load(source)
"""
    client(hub, script)
    assert hub.fetched == ["config.json", "model.safetensors"]


def test_an_outage_is_not_taken_for_an_absent_file(hub, recorded):
    write_checkpoint(recorded("kimi-k2.5"), hub.folder)
    (hub.folder / "preprocessor_config.json").write_text("{}")
    refused = """
import time
time.sleep = lambda seconds: None  # the library waits between its retries
with pytest.raises(kimi_ref.InputError, match="did not give its {}"):
    kimi_ref.load("owner/name")
"""
    for file, status in (INDEX, 429), ("preprocessor_config.json", 503):
        hub.outages = {file: status}
        client(hub, refused.format(file))
    hub.outages = {}
    client(hub, "kimi_ref.load('owner/name')")
    assert "preprocessor_config.json" in hub.fetched
    # What the hub has once said of a commit stays true, so a whole cache outlasts an outage.
    hub.outages = dict.fromkeys([INDEX, "preprocessor_config.json", "hf_quant_config.json"], 503)
    client(hub, "kimi_ref.load('owner/name')")
