"""Small changes to a checkpoint folder, and comparisons of the models that it gives."""

import hashlib
import json
from contextlib import contextmanager

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from kimi_ref.weights.loading.checkpoint import INDEX, SINGLE

ABSENT = object()
K3_LAYER = "language_model.model.layers.1."
K3_EXPERT = f"{K3_LAYER}block_sparse_moe.experts.0.w1.weight"


def stored(folder):
    files = folder.glob("*.safetensors")
    return {name: value.clone() for file in files for name, value in load_file(file).items()}


@contextmanager
def editing_tensors(folder):
    """The folder is left with one file and no index."""
    tensors = stored(folder)
    yield tensors
    for file in [*folder.glob("*.safetensors"), *folder.glob(INDEX)]:
        file.unlink()
    save_file({name: value.contiguous() for name, value in tensors.items()}, folder / SINGLE)


def changed(document, changes):
    """A copy with dotted keys set, or removed where the value is ABSENT."""
    document = json.loads(json.dumps(document))
    for path, value in changes.items():
        *sections, key = path.split(".")
        owner = document
        for section in sections:
            owner = owner[section]
        if value is ABSENT:
            del owner[key]
        else:
            owner[key] = value
    return document


def edit_json(path, changes):
    path.write_text(json.dumps(changed(json.loads(path.read_text()), changes)))


def assert_same_model(found, expected):
    assert found.config == expected.config
    ours, theirs = found.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def digest(values):
    """Of a tensor's values, bit for bit but for the sign of zero."""
    exact = (values.detach().double() + 0.0).contiguous()
    return hashlib.sha256(exact.numpy().tobytes()).hexdigest()[:16]


def rewrite(path, change=lambda tensors: None, metadata=None, **splitting):
    """Save a float32 GGUF file again, with its tensors changed in place and some keys set."""
    import gguf

    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    change(tensors)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents(), **splitting)
    keys = {key: field.contents() for key, field in reader.fields.items()} | (metadata or {})
    for key, value in keys.items():
        if value is not ABSENT and not key.startswith(("GGUF.", "general.architecture")):
            field = reader.fields.get(key)
            types = field.types if field else [gguf.GGUFValueType.get_type(value)]
            writer.add_key_value(key, value, *types)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    path.unlink()
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
