"""Runs llama.cpp once, in a process of its own: the library aborts on what it dislikes.

Usage: worker.py FOLDER. Reads request.json and inputs.npz there, and writes the graph's tensors to
text.npz and tower.npz: "<name> <n>" is [rows, width] from the nth graph that ran. It imports
nothing of kimi_ref, so it starts without torch.
"""

import ctypes
import json
import os
import sys
import traceback
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

CANNOT_LOAD = 3  # exit status
FIRST_SUM = "first_sum"  # the tower's graph leaves the sum of patches and positions unnamed
MLA_OUTPUT = "mla_output"  # as DeepSeek's leaves the product that follows `kqv_out`


class GgmlTensor(ctypes.Structure):
    """The first fields of `struct ggml_tensor`."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
    )


class Collector:
    """An evaluation callback that keeps the tensors whose names, less the layer, are wanted."""

    def __init__(self, wanted: list[str]) -> None:
        import llama_cpp
        from llama_cpp._ggml import libggml

        def bind(name: str, result: Any, *more: Any) -> Any:
            return ctypes.CFUNCTYPE(result, ctypes.c_void_p, *more)((name, libggml))

        self.name_of = bind("ggml_get_name", ctypes.c_char_p)
        self.operation_of = bind("ggml_op_desc", ctypes.c_char_p)
        self.size_of = bind("ggml_nbytes", ctypes.c_size_t)
        self.copy = bind(
            "ggml_backend_tensor_get", None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t
        )
        self.wanted = set(wanted)
        self.awaited: tuple[bytes, str] | None = None  # an operation, and a name for its next node
        self.parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self.callback = llama_cpp.ggml_backend_sched_eval_callback(self)

    def __call__(self, tensor: int, asking: bool, _: object) -> bool:
        try:
            return self.visit(tensor, asking)
        except Exception:  # ctypes would print it and carry on without the tap
            traceback.print_exc()
            os._exit(1)

    def visit(self, tensor: int, asking: bool) -> bool:
        name = self.name_of(tensor).decode()
        if self.awaited and self.operation_of(tensor) == self.awaited[0] and name != "patch_bias":
            name, self.awaited = self.awaited[1], self.awaited if asking else None
        stem, _, layer = name.partition("-")
        if stem == "kqv_out" and MLA_OUTPUT in self.wanted:
            self.awaited = b"MUL_MAT", f"{MLA_OUTPUT}-{layer}"
        wanted = stem in self.wanted and (layer.isdigit() or not layer)
        if asking:
            return wanted
        if wanted:
            self.parts[name].append(self.read(tensor, stem))
        return True

    def read(self, tensor: int, stem: str) -> np.ndarray:
        head = GgmlTensor.from_address(tensor)
        raw = np.empty(self.size_of(tensor), np.uint8)
        self.copy(tensor, raw.ctypes.data, 0, raw.size)
        dtype = {0: np.float32, 26: np.int32}[head.type]
        values: np.ndarray = np.ndarray(head.ne[::-1], dtype, raw.data, strides=head.nb[::-1])
        in_columns = stem in ("ffn_moe_weights", "ffn_moe_weights_scaled")  # [tokens, k, 1]
        return values.reshape(-1, head.ne[1 if in_columns else 0])

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {
            f"{name} {number}": part
            for name, parts in self.parts.items()
            for number, part in enumerate(parts)
        }
        np.savez(path, **arrays)


def loaded(handle: Any) -> Any:
    if not handle:
        sys.exit(CANNOT_LOAD)
    return handle


def succeed(what: str, status: int) -> None:
    if status:
        sys.exit(f"{what} returned {status}")


def encode(request: dict[str, Any], model: Any, images: list[np.ndarray], taps: Collector) -> None:
    """images: each uint8 [height, width, 3]"""
    from llama_cpp import mtmd_cpp as mtmd

    params = mtmd.mtmd_context_params_default()
    params.use_gpu = params.warmup = params.print_timings = False
    params.n_threads, params.flash_attn_type, params.cb_eval = request["threads"], 0, taps.callback
    params.image_min_tokens, params.image_max_tokens = 1, max(request["image_tokens"])
    tower = loaded(mtmd.mtmd_init_from_file(os.fsencode(request["tower"]), model, params))
    marker = mtmd.mtmd_default_marker()
    prompt = mtmd.mtmd_input_text(marker, len(marker), False, True)
    for image, tokens in zip(images, request["image_tokens"], strict=True):
        pixels = np.ctypeslib.as_ctypes(image.flatten())
        bitmap = mtmd.mtmd_bitmap_init(image.shape[1], image.shape[0], pixels)
        bitmaps, chunks = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), mtmd.mtmd_input_chunks_init()
        status = mtmd.mtmd_tokenize(tower, chunks, ctypes.pointer(prompt), bitmaps, 1)
        succeed("mtmd_tokenize", status)
        for number in range(mtmd.mtmd_input_chunks_size(chunks)):
            chunk = mtmd.mtmd_input_chunks_get(chunks, number)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE:
                if mtmd.mtmd_input_chunk_get_n_tokens(chunk) != tokens:
                    sys.exit(f"it resizes a picture of {image.shape[1]} x {image.shape[0]} pixels")
                taps.awaited = b"ADD", FIRST_SUM
                succeed("mtmd_encode_chunk", mtmd.mtmd_encode_chunk(tower, chunk))


def decode(
    request: dict[str, Any], model: Any, ids: np.ndarray, features: np.ndarray, taps: Collector
) -> None:
    """Feed the request's spans in turn: each of ids, or of image features where ids are -1."""
    import llama_cpp

    params = llama_cpp.llama_context_default_params()
    params.n_ctx = params.n_batch = max(len(ids), 32)
    params.n_threads = params.n_threads_batch = request["threads"]
    params.type_k = params.type_v = llama_cpp.GGML_TYPE_F32
    params.flash_attn_type, params.cb_eval = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED, taps.callback
    if betas := request["yarn_betas"]:
        params.yarn_beta_fast, params.yarn_beta_slow = betas
    context = loaded(llama_cpp.llama_init_from_model(model, params))
    width = llama_cpp.llama_model_n_embd(model)
    for start, stop in request["spans"]:
        count, media = stop - start, ids[start] < 0
        batch = llama_cpp.llama_batch_init(count, width if media else 0, 1)
        batch.n_tokens = count
        if media:
            rows, features = np.split(features, [count])
            np.ctypeslib.as_array(batch.embd, (count, width))[:] = rows
        else:
            np.ctypeslib.as_array(batch.token, (count,))[:] = ids[start:stop]
        for row in range(count):
            batch.pos[row], batch.logits[row] = start + row, True
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        succeed("llama_decode", llama_cpp.llama_decode(context, batch))
        llama_cpp.llama_batch_free(batch)


def main(folder: Path) -> None:
    import llama_cpp

    request = json.loads((folder / "request.json").read_text())
    inputs = np.load(folder / "inputs.npz")
    llama_cpp.llama_backend_init()
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = 0
    model = loaded(llama_cpp.llama_model_load_from_file(os.fsencode(request["model"]), params))
    tower, text = Collector(request["tower_taps"]), Collector(request["text_taps"])
    if images := [inputs[f"image{n}"] for n in range(len(request["image_tokens"]))]:
        encode(request, model, images, tower)
    if request["spans"]:
        features = np.concatenate(tower.parts["proj_out"]) if images else np.empty(0)
        decode(request, model, inputs["ids"], features, text)
    tower.save(folder / "tower.npz")
    text.save(folder / "text.npz")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
