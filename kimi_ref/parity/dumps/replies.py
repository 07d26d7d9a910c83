"""What servers reply with, as a dump of traffic: vLLM, SGLang, llama.cpp and the completions API.

A reply is known by its fields. Whatever the server, position t scores the token after it.
"""

import base64
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.limits import check_limit
from kimi_ref.parity.dumps.entry import Entries, Entry
from kimi_ref.parity.dumps.metadata import Notes
from kimi_ref.parity.dumps.traffic import Segment, link_rows

ROUTES = "routed_experts"  # [T, layers * top_k]; only a config says how that splits
REPLY_SUFFIXES = (".json", ".jsonl")
NO_LOGPROBS = "holds no log-probabilities"
_MOST_LISTED = 20  # of a whole row of logits
Json = Mapping[str, Any]
Scores = dict[int, float]  # a token's id -> its log-probability


@dataclass
class Exchange:
    """One request, and what the server said of it."""

    prompt: list[int]
    answer: list[int]
    top: dict[int, Scores] = field(default_factory=dict)  # by position: its likeliest tokens
    follows: dict[int, float] = field(default_factory=dict)  # and the token that does follow
    cached: int | None = None  # tokens that came from the prefix cache, if the server says
    routes: Tensor | None = None  # [every token but the last, layers * top_k]

    @property
    def fed(self) -> list[int]:
        """The answer's last token never went through the model."""
        return self.prompt + self.answer[:-1]

    def score(self, position: int, follows: float | None, top: Scores) -> None:
        if follows is not None:
            self.follows[position] = float(follows)
        if top:
            self.top[position] = top


def _ids(value: Any) -> list[int] | None:
    is_ids = isinstance(value, list) and value and all(type(x) is int for x in value)
    return value if is_ids else None


def _prompt(request: Json, key: str, returned: Any) -> list[int]:
    """The server's own account of the ids must agree with what it was sent."""
    sent, returned = _ids(request.get(key)), _ids(returned)
    # SGLang reports the vocabulary's last id as 0, since it takes it for a picture's hash.
    if sent and returned and returned not in (sent, [x * (x != max(sent)) for x in sent]):
        raise InputError(
            f"the server ran other ids than it was sent: {returned[:6]}... ({len(returned)}) for "
            f"{sent[:6]}... ({len(sent)})"
        )
    if not (sent or returned):
        raise InputError('does not give the prompt\'s ids; save {"request": ..., "reply": ...}')
    return sent or returned or []


def _counted(prompt: list[int], count: int | None) -> list[int]:
    if count not in (None, len(prompt)):
        raise InputError(f"the server ran {count} tokens for a prompt of {len(prompt)}")
    return prompt


def _token_id(token: str) -> int | None:
    return int(token[9:]) if token.startswith("token_id:") else None


def _likeliest(scores: Scores, count: int) -> Scores:
    """vLLM lists the token that follows beside the top k, so a list may be one longer."""
    return dict(sorted(scores.items(), key=lambda item: (-item[1], item[0]))[:count])


def _completion(request: Json, reply: Json, choice: Json) -> Exchange:
    usage = reply.get("usage") if len(reply["choices"]) == 1 else None
    usage, both = usage or {}, {**reply, **{k: v for k, v in choice.items() if v is not None}}
    key = "prompt" if "prompt" in request else "token_ids"
    prompt = _counted(
        _prompt(request, key, both.get("prompt_token_ids")), usage.get("prompt_tokens")
    )
    scored = choice.get("logprobs") or {}
    if "content" in scored:  # as in a chat's reply
        scored = {
            "tokens": [x["token"] for x in scored["content"]],
            "token_logprobs": [x["logprob"] for x in scored["content"]],
            "top_logprobs": [
                {y["token"]: y["logprob"] for y in x["top_logprobs"]} for x in scored["content"]
            ],
        }
    spelt = [_token_id(token) for token in scored.get("tokens") or ()]
    answer = _ids(choice.get("token_ids")) or _ids(spelt) or []
    if spelt and not answer:
        raise InputError("names its tokens by their text, and not by id; ask for return_token_ids")
    found = Exchange(
        prompt, answer, cached=(usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    )
    rows = both.get("prompt_logprobs") or []
    # vLLM starts with a null for the first token, and TensorRT-LLM with the second's scores.
    rows = [{int(n): x["logprob"] for n, x in row.items()} for row in rows if row is not None]
    for position, row in enumerate(rows[: len(prompt) - 1]):
        count = request.get("prompt_logprobs", min(map(len, rows)))
        top = (
            _likeliest(row, count if count >= 0 else _MOST_LISTED)
            if max(map(len, rows)) > 1
            else {}
        )
        found.score(position, row.get(prompt[position + 1]), top)
    for position, row in enumerate(choice.get("context_logits") or ()):
        logprobs = torch.tensor(row, dtype=torch.float64).log_softmax(0)
        found.score(position, None, _likeliest(dict(enumerate(logprobs.tolist())), _MOST_LISTED))
    generated = (scored.get("token_logprobs") or [])[-len(answer) :] if answer else []
    lists = (scored.get("top_logprobs") or [{}] * len(generated))[-len(generated) :]
    for n, (follows, listed) in enumerate(zip(generated, lists, strict=False)):
        by_id = {_token_id(token): x for token, x in (listed or {}).items()}
        count = request.get("logprobs") or min(len(x or ()) for x in lists)
        known = None not in by_id and not request.get("logprob_token_ids")
        found.score(len(prompt) - 1 + n, follows, _likeliest(by_id, count) if known else {})  # type: ignore[arg-type]
    if routes := choice.get(ROUTES):
        array = np.load(io.BytesIO(base64.b64decode(routes)), allow_pickle=False)
        found.routes = torch.from_numpy(array.astype(np.int64)).flatten(1)
    return found


def _generation(request: Json, meta: Json) -> Exchange:
    """SGLang's. Each score is a triple: the log-probability, the id and the text."""
    if (request.get("sampling_params") or {}).get("temperature", 1) not in (0, 1):
        raise InputError("SGLang's scores are divided by the temperature; sample at 0 or 1")
    given, made = (meta.get(f"{part}_token_logprobs") or [] for part in ("input", "output"))
    whole = len(given) == meta["prompt_tokens"]
    prompt = _prompt(request, "input_ids", [x[1] for x in given] if whole else None)
    found = Exchange(_counted(prompt, meta["prompt_tokens"]), [x[1] for x in made])
    found.cached = meta.get("cached_tokens")
    for part, first, scores in (
        ("input", len(prompt) - len(given), given),
        ("output", len(prompt), made),
    ):
        lists = meta.get(f"{part}_top_logprobs") or [None] * len(scores)
        for n, ((follows, *_), listed) in enumerate(zip(scores, lists, strict=True)):
            if first + n and (follows is not None or part == "output"):
                top = {x[1]: float("nan") if x[0] is None else x[0] for x in listed or ()}
                found.score(first + n - 1, float("nan") if follows is None else follows, top)
    if (routes := meta.get(ROUTES)) and not request.get("routed_experts_start_len"):
        flat = np.frombuffer(base64.b64decode(routes), "<i4").astype(np.int64)
        found.routes = torch.from_numpy(flat).view(len(found.fed), -1)
    return found


def _llamacpp(request: Json, reply: Json) -> Exchange:
    prompt = _counted(_prompt(request, "prompt", None), reply.get("tokens_evaluated"))
    steps = reply.get("completion_probabilities") or []
    found = Exchange(prompt, [step["id"] for step in steps])
    if _ids(reply.get("tokens")) not in (None, found.answer):
        raise InputError("its scores skip some generated tokens, as llama.cpp's do on broken UTF-8")
    found.cached = (reply.get("timings") or {}).get("cache_n")
    for n, step in enumerate(steps):
        found.score(
            len(prompt) - 1 + n, None, {x["id"]: x["logprob"] for x in step["top_logprobs"]}
        )
    return found


def exchanges_of(request: Json, reply: Any) -> list[Exchange]:
    """A reply may hold several answers."""
    try:
        if "choices" in reply:
            found = [_completion(request, reply, choice) for choice in reply["choices"]]
        elif "meta_info" in reply:
            found = [_generation(request, reply["meta_info"])]
        elif "tokens_evaluated" in reply or "completion_probabilities" in reply:
            found = [_llamacpp(request, reply)]
        else:
            raise InputError("is no reply of vLLM's, SGLang's, llama.cpp's or a completions API's")
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, EOFError) as error:
        raise InputError(f"the reply is not laid out as its server's are: {error!r}") from error
    if not found or not all(x.top or x.follows for x in found):
        raise InputError(NO_LOGPROBS)
    return found


def _cached(exchange: Exchange, earlier: Sequence[Exchange]) -> int:
    """How much of an earlier request's work this one goes on from. It has no scores there."""
    if not earlier or not (first_scored := min([*exchange.top, *exchange.follows])):
        return 0
    pairs = (zip(exchange.prompt, other.fed, strict=False) for other in earlier)
    shared = max(sum(1 for _ in takewhile(lambda x: x[0] == x[1], pair)) for pair in pairs)
    return min(shared, first_scored, shared if exchange.cached is None else exchange.cached)


def traffic_of(exchanges: Sequence[Exchange], no_prefix: Iterable[int] = ()) -> dict[str, Tensor]:
    """Each request's prompt is a pass, and so is each token that it decodes.

    Requests take no prefix that holds one of the ids in `no_prefix`, such as a placeholder.
    """
    check_limit("replies", sum(len(x.fed) for x in exchanges), "tokens")
    passes, ids, requests, scored, routes = [], list[int](), list[int](), [], []
    for n, exchange in enumerate(exchanges):
        fed, size = exchange.fed, len(exchange.prompt)
        start = 0 if set(fed) & set(no_prefix) else _cached(exchange, exchanges[:n])
        passes += [[Segment(n, start, size - start, fed)]]
        passes += [[Segment(n, at, 1)] for at in range(size, len(fed))]
        places = sorted(at for at in {*exchange.top, *exchange.follows} if at < len(fed))
        scored += [
            (len(ids) + at - start, exchange.top.get(at, {}), exchange.follows.get(at))
            for at in places
        ]
        ids, requests = ids + fed[start:], requests + [n] * (len(fed) - start)
        routes += [exchange.routes[start : len(fed)]] if exchange.routes is not None else []
    rows, lists, follows = zip(*scored, strict=True)
    dump = {
        "input_ids": torch.tensor([ids]),
        "previous_rows": torch.tensor(link_rows(passes, ids)),
        "request_ids": torch.tensor(requests),
        "step_lengths": torch.tensor([segment.length for (segment,) in passes]),
        "logit_positions": torch.tensor([rows]),
    }
    if width := max(map(len, lists)):
        filled = [[*top.items(), *[(-1, 0.0)] * (width - len(top))] for top in lists]
        pairs = torch.tensor([filled], dtype=torch.float64)
        dump |= {"top_ids": pairs[..., 0].long(), "top_logprobs": pairs[..., 1].float()}
    if None not in follows:
        dump["logprobs"] = torch.tensor([follows])
    elif not width:
        raise InputError(NO_LOGPROBS)
    if len(routes) == len(exchanges) and sum(map(len, routes)) == len(ids):
        dump[ROUTES] = torch.cat(routes)
    return dump


def reply_entries(path: Path, _: Notes) -> Entries:
    """A .json file holds a reply or a list of them, and a .jsonl file one on each line. Each may
    be {"request": ..., "reply": ...}."""
    check_limit(path, path.stat().st_size, "bytes of JSON")
    try:
        data = path.read_bytes()
        pieces = data.splitlines() if path.suffix.lower() == ".jsonl" else [data]
        documents = [json.loads(piece) for piece in pieces if piece.strip()]
        items = [x for found in documents for x in (found if isinstance(found, list) else [found])]
        if not items:
            raise InputError("holds no replies")
        pairs = [(x.get("request") or {}, x.get("reply", x.get("response", x))) for x in items]
        tensors = traffic_of([found for pair in pairs for found in exchanges_of(*pair)])
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"{path}: not the JSON of a server's replies ({error})") from error
    return {name: Entry.of(name, value) for name, value in tensors.items()}
