"""How each kind of server is asked for scores. `parity/dumps/replies.py` reads what comes back."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

from PIL import Image

from kimi_ref.backends.http.client import Client, Refusal
from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.replies import Exchange, exchanges_of

TOP = 5
# Greedy decoding of made-up weights soon repeats itself. At 1, scores are those of the raw logits.
TEMPERATURE = 1.0


class Completions:
    """The completions API, with vLLM's additions as far as the server takes them."""

    path: ClassVar[str] = "/v1/completions"
    scores_prompts: ClassVar[bool] = True
    no_images: ClassVar[str] = "the completions API takes ids or text, and no pictures"

    def __init__(self, client: Client, name: str, version: Any, model: str = "") -> None:
        self.client, self.name, self.model = client, name, model
        self.version = client.hidden(version)[:40] if version else None
        self.options = self._options()  # the first that the server takes is kept

    def _options(self) -> list[dict[str, Any]]:
        by_id = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        # TensorRT-LLM refuses fields that it does not know, and has had each of these.
        return [
            {"logprobs": TOP, "prompt_logprobs": TOP, **by_id},
            {"logprobs": TOP, "prompt_logprobs": TOP, "detokenize": False},
            {"logprobs": TOP, "detokenize": False},
            {"return_context_logits": True, "detokenize": False},
            {"logprobs": TOP},
        ]

    def _body(self, prompt: list[int], count: int, seed: int, whole: bool) -> dict[str, Any]:
        asked = {"model": self.model, "prompt": prompt, "max_tokens": count, "seed": seed}
        options = {k: v for k, v in self.options[0].items() if whole or k != "prompt_logprobs"}
        return asked | {"temperature": TEMPERATURE, "top_p": 1.0, "ignore_eos": True} | options

    def ask(self, prompt: list[int], count: int, seed: int, whole: bool, **more: Any) -> Exchange:
        """Generate `count` tokens. With `whole`, score the prompt too, which no cache can serve."""
        body = self._body(prompt, count, seed, whole)
        reply = self.client.ask(self.path, body | more)
        try:
            return exchanges_of(body, reply)[0]
        except InputError as error:
            raise InputError(f"{self.client.address}: {self.client.hidden(error)}") from None

    def settle(self, prompt: list[int]) -> None:
        """Find out with a short prompt which options the server takes."""
        refusals = []
        while self.options:
            try:
                self.ask(prompt, 1, 0, whole=True)
                return
            except Refusal as refusal:
                refusals.append(refusal)
                del self.options[0]
        raise refusals[0]

    def with_images(
        self, sent: list[int], ran: list[int], images: Sequence[Image.Image], count: int, seed: int
    ) -> Exchange:
        """`sent` has one placeholder for each image, and `ran` one for each of their tokens."""
        raise Refusal(self.no_images)


class SGLangServer(Completions):
    path = "/generate"

    def _options(self) -> list[dict[str, Any]]:
        return [{"return_routed_experts": True}, {}]

    def _body(self, prompt: list[int], count: int, seed: int, whole: bool) -> dict[str, Any]:
        sampling = {"max_new_tokens": count, "temperature": TEMPERATURE, "ignore_eos": True}
        scores = {"return_logprob": True, "top_logprobs_num": TOP, "logprob_start_len": whole - 1}
        return {"input_ids": prompt, "sampling_params": sampling} | scores | self.options[0]

    def with_images(
        self, sent: list[int], ran: list[int], images: Sequence[Image.Image], count: int, seed: int
    ) -> Exchange:
        files = [io.BytesIO() for _ in images]
        for image, file in zip(images, files, strict=True):
            image.save(file, "png")
        data = [f"data:image/png;base64,{base64.b64encode(x.getvalue()).decode()}" for x in files]
        return self.ask(ran, count, seed, whole=False, input_ids=sent, image_data=data)


class LlamaCppServer(Completions):
    path = "/completion"
    scores_prompts = False
    no_images = "llama.cpp takes pictures only inside a prompt of text, and not beside ids"

    def _options(self) -> list[dict[str, Any]]:
        return [{}]

    def _body(self, prompt: list[int], count: int, seed: int, whole: bool) -> dict[str, Any]:
        asked = {"prompt": prompt, "n_predict": count, "seed": seed, "cache_prompt": not whole}
        plain = {"temperature": TEMPERATURE, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        return asked | plain | {"n_probs": TOP, "ignore_eos": True, "return_tokens": True}


def _field(client: Client, path: str, key: str) -> Any:
    with suppress(Refusal):
        reply = client.ask(path)
        return reply.get(key) if isinstance(reply, dict) else None
    return None


def dialect_of(client: Client) -> Completions:
    """Every one of these servers lists its model, and names itself as the owner."""
    listed = client.ask("/v1/models")
    try:
        model, owner = str(listed["data"][0]["id"]), listed["data"][0].get("owned_by")
    except (LookupError, TypeError, AttributeError):
        raise InputError(f"{client.address}/v1/models: lists no model") from None
    if owner == "sglang":
        return SGLangServer(client, "sglang", _field(client, "/server_info", "version"))
    if owner == "llamacpp":
        return LlamaCppServer(client, "llama.cpp", _field(client, "/props", "build_info"))
    name = "vllm" if owner == "vllm" else "completions API"
    return Completions(client, name, _field(client, "/version", "version"), model)
