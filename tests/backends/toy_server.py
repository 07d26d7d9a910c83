"""A server on loopback that scores with a torch model, for what no real one can be made to do."""

import base64
import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from PIL import Image

import kimi_ref


@torch.no_grad()
def scored(model, prompt, count, **media):
    """The answer, and the log-probabilities after every token that was fed."""
    answer = [(17 * len(prompt) + n * n) % 250 for n in range(count)]
    return answer, model(torch.tensor([prompt + answer[:-1]]), **media).logits[
        0
    ].float().log_softmax(1)


def top(row):
    return zip(*(x.tolist() for x in row.topk(5)), strict=True)


def sglang(model, body):
    files = [base64.b64decode(url.partition(",")[2]) for url in body.get("image_data", ())]
    media = kimi_ref.preprocess([Image.open(io.BytesIO(x)) for x in files], model) if files else {}
    answer, rows = scored(
        model, body["input_ids"], body["sampling_params"]["max_new_tokens"], **media
    )
    meta = {"prompt_tokens": len(rows) - len(answer) + 1}
    parts = {"output": (answer, rows[-len(answer) :])}
    if body["logprob_start_len"] == 0:
        parts["input"] = body["input_ids"], [None, *rows]
    for part, (ids, scores) in parts.items():
        pairs = list(zip(ids, scores, strict=False))
        meta[f"{part}_token_logprobs"] = [
            [None if x is None else float(x[n]), n, None] for n, x in pairs
        ]
        meta[f"{part}_top_logprobs"] = [
            None if x is None else [[*y, None] for y in top(x)] for _, x in pairs
        ]
    return {"meta_info": meta}


def tensorrt_llm(model, body):
    """It refuses vLLM's fields, names tokens by their text, and has no null for the first token."""
    if "return_token_ids" in body:
        return 400, b"extra inputs are not permitted"
    prompt = body["prompt"]
    answer, rows = scored(model, prompt, body["max_tokens"])
    pairs = list(zip(prompt[1:] + answer, rows, strict=True))
    made = {
        "tokens": ["x"] * len(answer),
        "token_logprobs": [float(x[n]) for n, x in pairs[-len(answer) :]],
    }
    choice = {"token_ids": answer, "logprobs": made}
    if "prompt_logprobs" in body:
        listed = [[(float(x[n]), n), *top(x)] for n, x in pairs[: len(prompt)]]
        choice["prompt_logprobs"] = [{n: {"logprob": x} for x, n in row} for row in listed]
    return {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}


@contextmanager
def serving(answer, owner="other"):
    """`answer(body, handler)` gives JSON, or a status and bytes, or None once it has replied."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self, result):
            if result is not None:
                status, data = (
                    result if isinstance(result, tuple) else (200, json.dumps(result).encode())
                )
                self.send_response(status)
                self.send_header("Content-Length", str(len(data)))
                self.send_header("Location", "/elsewhere")
                self.end_headers()
                self.wfile.write(data)

        def do_GET(self):
            listed = {"data": [{"id": "toy", "owned_by": owner}]}
            self.reply(listed if self.path == "/v1/models" else (404, b""))

        def do_POST(self):
            self.reply(
                answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self)
            )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client that gives up closes the socket
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
