"""`python -m tests.release.pin FOLDER [PART...]` pins the release that Python imports."""

import argparse
import contextlib
import inspect
import io
import json
import pkgutil
import re
import shlex
import shutil
import sys
import sysconfig
import zipfile
from dataclasses import is_dataclass, replace
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

import kimi_ref
from kimi_ref.backends import Shape, backend_names, get_backend
from kimi_ref.cli import main
from kimi_ref.export import export
from kimi_ref.parity.dumps.raw import write_raw
from kimi_ref.parity.mistakes import MISTAKES, plant
from kimi_ref.presets import PRESETS, RELEASES, get_preset
from kimi_ref.testing import MECHANISM_NAMES, choices, golden
from kimi_ref.weights.writing.writer import write_checkpoint
from tests.release import pins

ROOT = Path(__file__).parents[2]
# Each command with the arguments that it requires. MISSING stands for a path that does not exist.
COMMANDS = {
    "demo": "--mistake MISSING",
    "run": "MISSING",
    "diff": "MISSING MISSING",
    "taps": "MISSING",
    "synth": "MISSING MISSING",
    "inspect": "MISSING",
    "export": "MISSING --format pt2 --out MISSING",
    "check": "MISSING MISSING",
    "kit": "MISSING MISSING",
    "compare": "MISSING MISSING",
}
SETTINGS = {
    "latent_eps": 0.25,
    "l2_eps": 0.25,
    "index_eps": 0.25,
    "vision_eps": 0.25,
    "attend_across_items": True,
    "excluded_score": 0.0,
    "zero_pad_embeddings": False,
    "absorbed_mla": True,
}
# Users are handed these and never build them, so only the listed members are pinned.
HANDED_OUT = {
    "kimi_ref.parity.dumps:Dump": ["shape", "spelling"],
    "kimi_ref.parity.mistakes:Mistake": ["constant", "fix", "name", "needs"],
    "kimi_ref.text.decoder:Layer": ["forward"],
}
# Shown in a notebook and never called there.
NAME_ONLY = {"kimi_ref.text.moe:MoE.forward"}


def write(path, document):
    """JSON with one line for each entry."""
    lines = (f"{json.dumps(k)}: {json.dumps(v, allow_nan=False)}" for k, v in document.items())
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def public_paths():
    """What the manual and the notebooks import or spell out."""
    found = pkgutil.walk_packages(kimi_ref.__path__, "kimi_ref.")
    modules = {"kimi_ref", *(module.name for module in found)} - {"kimi_ref.__main__"}
    listed = ("kimi_ref", "kimi_ref.presets", "kimi_ref.config")  # the manual says "all of these"
    paths = {f"{m}:{name}" for m in listed for name in getattr(import_module(m), "__all__", ())}
    texts = [page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]]
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        texts += ["".join(cell["source"]) for cell in pins.read(notebook)["cells"]]
    text = "\n".join(texts)
    for module, names in re.findall(r"^from (kimi_ref[\w.]*) import (\([^)]*|.*)", text, re.M):
        paths |= {f"{module}:{name}" for name in re.findall(r"\w+", names)}
    for module, name in re.findall(r"\b(kimi_ref(?:\.\w+)*)\.(\w+)", text):
        if module in modules and f"{module}.{name}" not in modules:
            paths.add(f"{module}:{name}")
    for module, names in re.findall(r"^\| `([\w.]+)` \| ([^|]*) \|", text, re.M):
        if "." in module and (module := f"kimi_ref.{module.removeprefix('kimi_ref.')}") in modules:
            paths |= {f"{module}:{name}" for name in re.findall(r"`([a-zA-Z]\w*)`", names)}
    return sorted(paths)


def api():
    table = {}
    for path in public_paths():
        value, entry = pins.find(path), {}
        if path in HANDED_OUT:
            table[path] = {"attributes": HANDED_OUT[path]}
            continue
        table[path] = entry
        if callable(value):
            with contextlib.suppress(ValueError):  # an exception has no signature
                entry["parameters"] = pins.parameters(value)
        if isinstance(value, type):
            entry["attributes"] = pins.attributes(value)
            entry["dataclass"] = is_dataclass(value)
            for name in entry["attributes"]:
                member, method = getattr(value, name, None), f"{path}.{name}"
                if inspect.isroutine(member) and callable(member) and method not in NAME_ONLY:
                    table[method] = {"parameters": pins.parameters(member)}
    return table


def flags(name):
    """A use of each spelling of each option of a command, and of each of its choices."""
    patch = mock.patch.object(
        argparse.ArgumentParser, "print_help", autospec=True, side_effect=lambda *_: None
    )
    with patch as helped, contextlib.suppress(SystemExit):
        main([name, "--help"])
    for action in helped.call_args.args[0]._actions:
        one = "1" if action.type in (int, float) else "MISSING"
        value = {None: one, 0: "", "+": "MISSING MISSING"}
        value["*"] = value["+"]
        for flag in set(action.option_strings) - {"-h", "--help"}:
            for choice in action.choices or [value[action.nargs]]:
                yield f"{flag} {choice}".strip()


def names():
    backends = {name: get_backend(name) for name in backend_names()}
    return {
        "mistakes": sorted(MISTAKES),
        "mistakes with a constant": sorted(name for name in MISTAKES if MISTAKES[name].constant),
        "choices": {name: sorted(choices(name)) for name in MECHANISM_NAMES},
        "kernels": {name: pins.parameters(golden(name)) for name in MECHANISM_NAMES},
        "backends": {
            name: {
                "suffixes": list(backend.suffixes),
                "releases": list(backend.releases),
                "deviations": sorted({deviation.name for deviation in backend.deviations}),
            }
            for name, backend in backends.items()
        },
    }


def settings():
    """Each setting, with a value and the part of the config that it changes."""

    def changed(old, new):
        if not isinstance(old, dict):
            return new
        return {key: changed(old[key], new[key]) for key in old if old[key] != new[key]}

    def config(**setting):
        return pins.plain(kimi_ref.load("kimi-k3.1-tiny", device="meta", **setting).config)

    return {
        name: {"value": value, "config": changed(config(), config(**{name: value}))}
        for name, value in SETTINGS.items()
    }


def taps(preset):
    listed = pins.command("taps", preset)[1]["taps"]
    return {tap["name"]: [tap["shape"], tap["standard"]] for tap in listed}


def presets(scratch):
    """Those that no earlier release has pinned."""
    table, files = {}, [folder / "presets.json" for folder in pins.PINNED]
    known = {name for file in files if file.exists() for name in pins.read(file)}
    names = [*PRESETS, "kimi-k2.6", "kimi-k2.7", "kimi-k2.6-tiny", "kimi-k2.7-tiny"]
    for name in (name for name in names if name not in known):
        table[name] = entry = {"preset": pins.plain(get_preset(name))}
        if name in RELEASES:
            entry["rows"] = pins.sampled_weights(name)
        elif name in PRESETS:
            entry["seeds"] = [pins.whole_weights(name, n, scratch / f"{name}{n}") for n in (0, 1)]
            entry["logits"] = pins.some_logits(kimi_ref.load(name))
    return table


def small(release):
    """A seeded model with every mechanism of its release, in two narrow layers."""
    preset = get_preset(f"{release}-tiny")
    config, text, vision = preset.config, preset.config.text, preset.config.vision
    ranks = {"q_rank": text.mla.q_rank and 12, "kv_rank": 16}
    text = replace(
        text,
        vocab_size=40,
        width=136 if preset.storage.quantisation == "fp8" else 32,  # FP8: a partial edge block
        layers=2,
        dense_width=24,
        mla=replace(text.mla, heads=2, nope_dim=8, rope_dim=4, v_dim=6, **ranks),
        kda=text.kda and replace(text.kda, heads=2, head_dim=8),
        kda_layers=(0,) if text.kda else (),
        indexer=text.indexer and replace(text.indexer, head_dim=8, top_k=6),
        sparse_layers=(1,) if text.indexer else (),
        moe=replace(text.moe, experts=4, top_k=2, latent_width=text.moe.latent_width and 32),
        moe_layers=(1,),
    )
    if vision:
        inner = 8 if vision.attention_width == vision.width else 16
        vision = replace(vision, width=8, attention_width=inner, layers=1, mlp_width=12)
    ids = {
        "media_token_id": config.media_token_id and 37,
        "pad_token_id": config.pad_token_id and 39,
    }
    config = replace(config, text=text, vision=vision, **ids)
    return kimi_ref.load(replace(preset, config=config), seed=3)


def checkpoints():
    """One for each release, and the other forms that `synth` writes."""
    for release in RELEASES:
        shards = {"shard_bytes": 30_000} if release == "kimi-k3" else {}
        write_checkpoint(small(release), f"checkpoints/{release}", **shards)
    write_checkpoint(small("kimi-linear"), "checkpoints/decoded", decoded=True)
    get_backend("transformers").write_checkpoint(
        small("kimi-k2.5"), Path("checkpoints/transformers")
    )
    table = {}
    for folder in sorted(Path("checkpoints").iterdir()):
        model = kimi_ref.load(folder)
        table[folder.name] = {
            "config": pins.plain(model.config),
            "weights": pins.decoded_digest(model),
            "logits": pins.some_logits(model),
            "inspection": pins.command("inspect", folder)[1],
        }
    return table


def artifacts():
    """A folder for `--kimi-artifacts`. Gives the `diff` command for each of its dumps."""
    source = "checkpoints/kimi-k3.1"
    wide, narrow = (kimi_ref.load(source, dtype) for dtype in (torch.float32, torch.bfloat16))
    inputs = pins.fixed_inputs(wide.config, 8)
    ids = pins.fixed_inputs(replace(wide.config, vision=None), 10)
    padded = {
        "input_ids": ids["input_ids"].view(2, 5),
        "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [0, 1, 1, 1, 1]]),
        "step_lengths": torch.tensor([4, 1]),
    }
    packed = ids | {"cu_seqlens": torch.tensor([0, 4, 10]), "logit_positions": torch.tensor([3, 9])}

    def save(name, taps):
        kimi_ref.save_trace(taps, f"dumps/{name}.safetensors")

    Path("dumps/ranks").mkdir(parents=True)
    save("every-tap", kimi_ref.trace(wide, "all", **inputs))
    save("steps", kimi_ref.trace(narrow, **padded))
    save("packed", kimi_ref.trace(wide, "logits", **packed))
    save("logits-only", kimi_ref.trace(narrow, "logits", **ids))
    save("wrong-gate", kimi_ref.trace(plant(narrow, "mla-gate-silu"), **ids))
    save("wrong-merge", kimi_ref.trace(plant(wide, "merge-by-channel"), "vision_tower*", **inputs))
    save("other-eps", kimi_ref.trace(kimi_ref.load(source, torch.float32, latent_eps=0.25), **ids))
    with kimi_ref.record(wide, "dumps/recorded.safetensors"):
        wide.generate(ids["input_ids"], max_new_tokens=2)

    layer = "language_model.model.layers.{}".format
    taps = kimi_ref.trace(wide, "all", **ids)
    save(
        "renamed",
        {
            "tokens": taps["input_ids"],
            "l_out-0": taps[layer(0)],
            "block2.attention": taps[layer("1.self_attn")],
            "text.norm": taps["language_model.model.norm"],
            "branch.1": taps[layer(1)] * 0.25,
            "stream.1": taps[layer(1)] * 0.75,
            "state.0": taps[layer("0.self_attn.cache.state")].mT.contiguous(),
            "scratch.buffer": torch.zeros(3),
        },
    )
    state = {"tap": layer("{n}.self_attn.cache.state"), "rearrange": "s h v k -> s h k v"}
    name_map = {
        "format_version": 1,
        "tokens": "input_ids",
        "l_out-{n}": layer("{n}"),
        "block{n}.attention": layer("{n-1}.self_attn"),
        "text.*": "language_model.model.*",
        "branch.{n} + stream.{n}": layer("{n}"),
        "state.{n}": state,
        "scratch.*": None,
    }
    write("dumps/names.json", name_map)
    for rank, share in enumerate([0.25, 0.75]):
        attention = {layer("0.self_attn"): taps[layer("0.self_attn")] * share}
        logits = {"logits": taps["logits"].chunk(2, -1)[rank].contiguous()}
        save(f"ranks/{rank}", ids | attention | logits)
    np.savez("dumps/numpy.npz", **{name: taps[name].numpy() for name in ("input_ids", "logits")})
    torch.save({name: taps[name] for name in ("input_ids", "logits")}, "dumps/torch.pt")
    Image.radial_gradient("L").resize((40, 20)).save("dumps/picture.png")
    save("pixels", kimi_ref.preprocess(["dumps/picture.png"], wide))

    write(
        "dumps/parity.json",
        {
            "format_version": 1,
            "renamed.*": {"names": "names.json"},
            "ranks": {"shards": {"*.self_attn": "sum", "logits": -1}},
            "other-eps.*": {"settings": {"latent_eps": 0.25}, "layers": "1", "padded": True},
            "steps.*": {"precision": "bfloat16", "declare": "fp8-kv-cache"},
            "numpy.npz": {"weights": "checkpoint", "only": "text"},
            "pixels.*": {"images": ["picture.png"]},
            "export": {
                "backend": "pt2",
                "precision": "float32",
                "correct": [],
                "examples": 0,
                "seed": 1,
            },
            "wrong-merge.*": None,
        },
    )
    words = {
        path.stem: f"dumps/{path.name}"
        for path in sorted(Path("dumps").iterdir())
        if path.suffix in (".safetensors", ".npz", ".pt")
    }
    words["renamed"] += " --names dumps/names.json"
    words["other-eps"] += " --set latent_eps=0.25 --layers 1"
    words["numpy"] += f" --weights {source} --only text"
    words["pixels"] += " --images dumps/picture.png"
    words["steps"] += " --precision bfloat16 --declare fp8-kv-cache"
    words["ranks"] = (
        "dumps/ranks/0.safetensors dumps/ranks/1.safetensors "
        "--shard *.self_attn=sum --shard logits=-1"
    )
    return {name: f"diff {source} {rest}" for name, rest in words.items()}


def _without_local_paths(data):
    """Exporters keep stack traces. Each folder's name gives way to as many underscores."""
    for folder in (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(ROOT)):
        data = data.replace(folder.encode(), b"_" * len(folder.encode()))
    return data


def _scrubbed(path):
    if path.suffix != ".pt2":
        return _without_local_paths(path.read_bytes())
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(zipfile.ZipInfo(name), _without_local_paths(old.read(name)))
    return buffer.getvalue()


def exports():
    """Each format as an archive, and a saved failure. Gives the command that replays it."""
    source = "checkpoints/kimi-k3.1"
    Path("exports").mkdir()
    for format in ("onnx", "executorch", "pt2"):
        shutil.rmtree("export", ignore_errors=True)
        sizes = {"chunk": 2, "max_tokens": 12, "max_patches": 32}
        export(kimi_ref.load(source), "export", format, taps=True, **sizes)
        with zipfile.ZipFile(f"exports/{format}.zip", "w") as archive:
            for path in sorted(Path("export").iterdir()):
                archive.writestr(zipfile.ZipInfo(path.name), _scrubbed(path), zipfile.ZIP_LZMA)
    result = kimi_ref.check(
        kimi_ref.load(source, vision_eps=0.25),
        "export/vision.pt2",
        names={"image_features": "image_features"},
        cases=[Shape(tokens=0, grids=[(1, 2, 4)])],
        out="failures",
    )
    words = shlex.split(result.failures[0].replay)[1:]
    return " ".join(word.replace(f"{Path.cwd()}/", "") for word in words)


def reports(commands):
    table = {}
    for name, words in commands.items():
        status, report = pins.command(*words.split())
        table[name] = {"command": words, "status": status, "report": report}
    return table


def kit():
    """With a raw dump of a batch, one that borrows its probe's inputs, and traces of traffic.

    Only some probes keep their golden results, which are most of its size.
    """
    write_checkpoint(small("kimi-k3.1"), "scratch/source")
    pins.command("kit", "scratch/source", root := Path("scratch/kit"))
    port = kimi_ref.load(root / "checkpoint", torch.bfloat16)

    def run(probe, model=port):
        return kimi_ref.trace(model, **load_file(root / f"probes/{probe}/inputs.safetensors"))

    write_raw(run("left-padding"), root / "dumps/raw")
    write_raw(
        {n: x for n, x in run("image").items() if "." in n or n == "logits"}, root / "dumps/image"
    )
    write_raw(run("decode", plant(port, "conv-history-lost")), root / "dumps/decode")
    traffic = {
        "input_ids": torch.tensor([[5, 17, 2, 7, 30, 11, 9, 8, 4, 6]]),
        "previous_rows": torch.tensor([-1, 0, 1, 2, 3, 4, 2, 6, 4, 7]),
        "request_ids": torch.tensor([0, 0, 0, 0, 0, 0, 1, 1, 0, 1]),
        "step_lengths": torch.tensor([4, 4, 2]),
    }
    kimi_ref.save_trace(kimi_ref.trace(port, **traffic), root / "dumps/traffic.safetensors")
    for golden_results in root.glob("probes/*/golden"):
        if golden_results.parent.name not in ("one-token", "image"):
            shutil.rmtree(golden_results)
    with zipfile.ZipFile("kit.zip", "w") as archive:
        for path in sorted(filter(Path.is_file, root.rglob("*"))):
            name = zipfile.ZipInfo(path.relative_to(root).as_posix())
            archive.writestr(name, path.read_bytes(), zipfile.ZIP_LZMA)
    with contextlib.chdir(root):
        commands = {
            n: f"diff checkpoint dumps/{n}" for n in ("raw", "decode", "traffic.safetensors")
        }
        return reports(commands)


PARTS = {
    "api": api,
    "commands": lambda: {
        n: {"required": w, "flags": sorted(flags(n))} for n, w in COMMANDS.items()
    },
    "names": names,
    "settings": settings,
    "taps": lambda: {name: taps(f"{name}-tiny") for name in RELEASES},
    "presets": lambda: presets(Path("scratch")),
    "checkpoints": checkpoints,
    "reports": lambda: reports(artifacts()),
    "replays": lambda: reports({"vision-eps": exports()}),
    "kit": kit,
    "weights_manifest": lambda: pins.read(files("kimi_ref") / "weights_manifest.json"),
}


def pin(folder, parts):
    folder.mkdir()  # a release that is pinned is never pinned again
    with contextlib.chdir(folder):
        for part in parts:
            write(f"{part}.json", PARTS[part]())
        for scratch in ("scratch", "export"):
            shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    pin(Path(__file__).parent / sys.argv[1], sys.argv[2:] or PARTS)
