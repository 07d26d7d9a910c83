"""`check` on a server: what it sends, what it saves, and replies that must give no verdict."""

import json
import time

import pytest

import kimi_ref
from kimi_ref import InputError
from kimi_ref.backends.http import client
from kimi_ref.cli import main
from tests.backends.toy_server import serving, sglang, tensorrt_llm
from tests.judge.runs import model

KEY = "sk-not-for-anyone's-eyes"


def test_a_plain_completions_api_passes_and_its_key_goes_nowhere_else(
    tmp_path, monkeypatch, capsys
):
    keys, port = set(), model("kimi-k2", "bfloat16")

    def answer(body, handler):
        keys.add(handler.headers["Authorization"])
        return tensorrt_llm(port, body)

    monkeypatch.setenv(client.API_KEY, KEY)
    with serving(lambda *_: (502, b"")) as proxy, serving(answer) as address:
        monkeypatch.setenv("HTTP_PROXY", proxy)
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        out = ["--out", str(tmp_path), "--html", str(page := tmp_path / "page.html")]
        assert main(["check", "kimi-k2-tiny", f"{address}/v1", *out]) == 0
    (dump,) = tmp_path.glob("*.safetensors")
    assert keys == {f"Bearer {KEY}"} and "Each token&#x27;s top_logprobs" in page.read_text()
    assert (
        KEY.encode() not in capsys.readouterr().out.encode() + dump.read_bytes() + page.read_bytes()
    )
    assert main(["diff", "kimi-k2-tiny", str(dump)]) == 0


@pytest.mark.parametrize("mistake", [None, "patch-channels-bgr"])
def test_pictures_are_sent_where_a_server_takes_them(mistake):
    port = model("kimi-k2.5", "bfloat16")
    port = kimi_ref.plant(port, mistake) if mistake else port
    with serving(lambda body, _: sglang(port, body), "sglang") as address:
        result = kimi_ref.check(model("kimi-k2.5"), address)
    assert (result.verdict, result.part) == ("fail" if mistake else "pass", None)
    assert not mistake or any("wrong in tokens after media" in x for x in result.report.pattern)


def test_a_server_that_takes_no_pictures_passes_for_its_text_alone():
    port = model("kimi-k2.5", "bfloat16")
    with serving(lambda body, _: tensorrt_llm(port, body)) as address:
        result = kimi_ref.check(model("kimi-k2.5"), address)
    assert (result.verdict, result.part) == ("pass", "the text model")
    assert "no pictures were judged: the completions API takes" in result.notes[0]


def _cut_short(_, handler):
    handler.wfile.write(b'HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\n{"choices"')


def _drips(_, handler):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
    for _ in range(100):
        handler.wfile.write(b" ")
        time.sleep(0.02)


def _choice(**fields):
    return lambda *_: {"choices": [fields]}


BAD_REPLIES = {
    "status 429.*try again": lambda *_: (429, b""),
    "status 503.*try again": lambda *_: (503, b""),
    r"status 401: no such key \*\*\*; put its key in": lambda *_: (
        401,
        f"no such key {KEY}".encode(),
    ),
    "redirects are not followed": lambda *_: (307, b""),
    "status 500: out of memory": lambda *_: (500, b"out of memory"),
    "no whole reply within 0.3 seconds": lambda *_: time.sleep(1),
    "no whole reply within": _drips,
    "cut short: ": _cut_short,
    "cut short, or is not JSON": lambda *_: (200, b'{"choices": ['),
    "over 1,000 bytes": lambda *_: {"text": "x" * 2000},
    "holds no log-probabilities": _choice(text="fluent", logprobs=None),
    "by their text": _choice(logprobs={"tokens": ["a"], "token_logprobs": [-1.0]}),
    "ran other ids": _choice(prompt_token_ids=[1, 2, 3]),
    "ran 3 tokens for a prompt of 2": lambda *_: {"choices": [{}], "usage": {"prompt_tokens": 3}},
    "not laid out": _choice(prompt_logprobs=[None, 7]),
}


@pytest.mark.parametrize("message", BAD_REPLIES)
def test_a_bad_reply_is_an_error_and_never_a_verdict(message, monkeypatch):
    monkeypatch.setattr(client, "MOST_BYTES", 1000)
    monkeypatch.setenv(client.API_KEY, KEY)
    with serving(BAD_REPLIES[message]) as address, pytest.raises(InputError, match=message):
        kimi_ref.check(model("kimi-k2"), address, time_limit=0.3)


def test_an_address_holds_no_secret_and_one_that_is_closed_says_so(capsys):
    with serving(lambda *_: {}) as address:
        assert main(["check", "kimi-k2-tiny", address.replace("//", "//me:secret@")]) == 2
    assert "secret" not in capsys.readouterr().err
    assert main(["check", "kimi-k2-tiny", address]) == 2
    assert "cannot connect" in capsys.readouterr().err


def test_a_real_reply_of_vllms_passes_however_it_was_saved(cases, tmp_path):
    saved, golden = (
        json.loads((cases / "vllm-reply.json").read_text()),
        kimi_ref.load("kimi-k2-small"),
    )
    texts = {
        "both.json": json.dumps(saved, indent=1, sort_keys=True),
        "reply.jsonl": json.dumps(saved["reply"]) + "\r\n\r\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode("utf-16" if name == "both.json" else "utf-8-sig"))
    reports = [kimi_ref.diff(golden, tmp_path / name) for name in texts]
    assert {(x.verdict, x.precision["text"], x.budget_used) for x in reports} == {
        ("pass", "bfloat16", reports[0].budget_used)
    }
    (tmp_path / "empty.jsonl").write_text("\n")
    with pytest.raises(kimi_ref.InputError, match="holds no replies"):
        kimi_ref.diff(golden, tmp_path / "empty.jsonl")
    other = kimi_ref.load("kimi-k2-small", seed=1)
    assert kimi_ref.diff(other, cases / "vllm-reply.json", diagnose=False).verdict == "fail"
