"""What a port worked out for itself is an answer, and is never taken for the question."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import kimi_ref
from kimi_ref import InputError
from kimi_ref.text.cache import MLACache
from tests.judge.runs import ids, model, only

PROMPT = 6


def port(release="kimi-k2"):
    return model(release, "float32")


def judged(dump, release="kimi-k2", **options):
    return kimi_ref.diff(model(release), dump, diagnose=False, **options)


def decode(release, position=None, mask=None, **prefill):
    """A prompt and three steps. `position` and `mask` give each step's from the cache's length."""
    with kimi_ref.record(run := port(release)) as dump:
        batch = len(prefill.get("attention_mask", "x"))
        cache = run(prefill.pop("input_ids", ids(PROMPT, batch)), **prefill).cache
        for step in range(3):
            cached = cache.layout.sequences.shape[1]
            given = {"position_ids": torch.tensor([[position(cached)]])} if position else {}
            given |= {"attention_mask": mask(cached)} if mask else {}
            cache = run(ids(1, batch, seed=step + 1), cache=cache, **given).cache
    return dump


WRONG_POSITIONS = {
    "zero": lambda n: 0,
    "one too far": lambda n: n + 1,
    "one short": lambda n: n - 1,
    "stuck": lambda n: PROMPT,
    "doubled": lambda n: 2 * n,
}


@pytest.mark.parametrize("release", ["kimi-k2", "kimi-linear"])
@pytest.mark.parametrize("mistake", WRONG_POSITIONS)
def test_decoding_at_wrong_positions_fails_unless_it_is_meant(release, mistake):
    dump = decode(release, WRONG_POSITIONS[mistake])
    report = judged(dump, release)
    assert report.first_failure == "position_ids" and "--as-given" in report.summary()
    assert judged(dump, release, as_given=True).verdict == "pass"


def test_honest_positions_pass_however_far_or_spread():
    assert judged(decode("kimi-k2", lambda n: n)).verdict == "pass"
    for position in (lambda n: n + 3000, lambda n: n * 300):
        prefill = position(torch.arange(PROMPT))[None]
        assert judged(decode("kimi-k2", position, position_ids=prefill)).verdict == "pass"


def test_steps_that_forget_the_prefills_offset_fail():
    run = decode("kimi-k2", lambda n: n, position_ids=torch.arange(PROMPT)[None] + 3000)
    assert judged(run).first_failure == "position_ids"


@pytest.mark.parametrize("positions", [[0] * 6, [250, 251, 252, 3, 4, 5], [0, 1, 2, 2, 2, 2]])
def test_positions_that_do_not_rise_within_one_call_fail(positions):
    dump = kimi_ref.trace(port(), input_ids=ids(6), position_ids=torch.tensor([positions]))
    assert judged(dump).first_failure == "position_ids"


@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (-1, "fail")])
def test_positions_after_media_count_its_tokens(shift, verdict):
    tokens = ids(PROMPT)
    tokens[0, 2] = port("kimi-k3").config.media_token_id
    media = {"pixel_values": torch.ones(16, 3, 14, 14), "grid_thws": torch.tensor([[1, 4, 4]])}
    dump = decode("kimi-k3", lambda n: n + shift, input_ids=tokens, **media)
    assert judged(dump, "kimi-k3", only="text").verdict == verdict


def test_drafts_that_stay_in_the_cache_fail(cases):
    report = kimi_ref.diff(
        kimi_ref.load(cases / "trained-linear"), cases / "trained-linear--no-rollback.safetensors"
    )
    assert report.first_failure == "position_ids"
    assert "token 34 at position 31" in report.pattern[0] and "at 33" in report.pattern[0]


def cropped(cache, keep):
    layers = tuple(MLACache(x.latent[:, :keep], x.shared_key[:, :keep]) for x in cache.layers)
    layout = cache.layout._replace(sequences=cache.layout.sequences[:, :keep])
    return cache._replace(layout=layout, layers=layers)


@pytest.mark.parametrize(("keep", "failure"), [(8, None), (9, "position_ids"), (7, "position_ids")])
def test_a_cache_must_be_cut_back_to_the_next_position(keep, failure):
    with kimi_ref.record(run := port()) as dump:
        cache = run(ids(4, seed=1), cache=run(ids(PROMPT)).cache).cache
        run(ids(1, seed=2), position_ids=torch.tensor([[8]]), cache=cropped(cache, keep))
    assert judged(dump).first_failure == failure


class Wrapped(nn.Module):
    """Has the golden model's modules, and takes whatever arguments `run` does."""

    def __init__(self, run, release="kimi-k2"):
        super().__init__()
        self.model, self.lm_head, self.run = port(release).model, port(release).lm_head, run

    def forward(self, input_ids, **given):
        return self.run(input_ids, **given)


@pytest.mark.parametrize("mistake", ["zero", "one short", "stuck", None])
def test_a_cache_that_is_written_at_the_position_hides_no_wrong_one(mistake):
    caches = [None]

    def run(tokens, position_ids):
        keep = int(position_ids[0, 0])
        logits, caches[0] = port()(tokens, cache=cropped(caches[0], keep) if keep else None)
        return logits

    with kimi_ref.record(engine := Wrapped(run)) as dump:
        engine(ids(PROMPT), position_ids=torch.arange(PROMPT)[None])
        for n in range(PROMPT, PROMPT + 3):
            position = WRONG_POSITIONS[mistake](n) if mistake else n
            engine(ids(1, seed=n), position_ids=torch.tensor([[position]]))
    assert judged(dump).first_failure == (mistake and "position_ids")
    assert judged(dump, as_given=True).verdict == "pass"


LEFT = torch.tensor([[1] * PROMPT, [0, 0] + [1] * (PROMPT - 2)])
MASKS = {
    "honest": (LEFT, lambda n: nn.functional.pad(LEFT, (0, n + 1 - PROMPT), value=1)),
    "forgets the padding": (LEFT, lambda n: torch.ones(2, n + 1)),
    "grows by zeros": (LEFT, lambda n: nn.functional.pad(LEFT, (0, n + 1 - PROMPT))),
    "grows leftwards": (
        LEFT.flip(1),
        lambda n: nn.functional.pad(LEFT.flip(1), (n + 1 - PROMPT, 0), value=1),
    ),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_must_agree_with_what_was_cached(kind, tmp_path):
    prefill, mask = MASKS[kind]
    decode("kimi-k2", mask=mask, attention_mask=prefill).save(path := tmp_path / "dump.npz")
    assert judged(path).first_failure == (None if kind == "honest" else "attention_mask")


NUMBERS = torch.tensor([[1, 1, 1, 2, 2, 2, 2, 3], [1, 1, 2, 2, 2, 2, 0, 0]])
POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 0], [0, 1, 0, 1, 2, 3, 0, 0]])
BOUNDS = torch.tensor([0, 3, 7, 8, 10, 16])
BLOCKS = ((NUMBERS[:, :, None] == NUMBERS[:, None]) & (NUMBERS > 0)[:, None]).tril()[:, None]
PACKINGS = {
    "positions": lambda b: {"position_ids": POSITIONS[:b], "attention_mask": NUMBERS[:b] > 0},
    "numbered mask": lambda b: {"attention_mask": NUMBERS[:b]},
    "boolean blocks": lambda b: {"attention_mask": BLOCKS[:b]},
    "additive blocks": lambda b: {"attention_mask": BLOCKS[:b].float().log()},
    "cu_seq_lens_q": lambda b: {"cu_seq_lens_q": BOUNDS[: 2 + 2 * b], "max_length_q": 6},
    "unpadded bounds": lambda b: {
        "cu_seqlens": torch.tensor([*BOUNDS[: 2 + 2 * b].clamp(max=14), -1]),
        "attention_mask": NUMBERS[:b] > 0,
    },
    "seq_idx": lambda b: {"seq_idx": NUMBERS[:b].cummax(1).values - 1},
    "packed_seq_params": lambda b: {
        "packed_seq_params": SimpleNamespace(cu_seqlens_q=BOUNDS[: 2 + 2 * b])
    },
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("form", PACKINGS)
def test_packing_is_read_in_each_form(form, batch):
    def verdict(**inputs):
        def run(tokens, **_):
            logits = port("kimi-linear")(tokens.view(1, -1), **inputs).logits
            return logits.view(batch, 8, -1)

        with kimi_ref.record(trainer := Wrapped(run, "kimi-linear"), taps="lm_head") as dump:
            trainer(ids(8, batch), **PACKINGS[form](batch))
        return judged(dump, "kimi-linear").verdict

    assert verdict(cu_seqlens=BOUNDS[: 2 + 2 * batch]) == "pass"
    assert verdict(cu_seqlens=torch.arange(batch + 1) * 8) == "fail"


def test_forms_of_packing_that_disagree_are_refused():
    dump = kimi_ref.trace(port(), input_ids=ids(8), cu_seqlens=torch.tensor([0, 4, 8]))
    with pytest.raises(InputError, match="disagree on where the documents start"):
        judged(dump | {"attention_mask": NUMBERS[:1]})


@pytest.mark.parametrize(("second", "failure"), [(0.0, None), (0.5, "pixel_values")])
def test_a_prefix_cache_must_not_ignore_the_picture(second, failure):
    media, grid = port("kimi-k2.5").config.media_token_id, torch.tensor([[1, 2, 4]])
    dump = kimi_ref.trace(
        port("kimi-k2.5"),
        "language_model.model.layers.?",
        input_ids=torch.tensor([5, media, media, 6, 7, 8]),
        previous_rows=torch.tensor([-1, 0, 1, 2, 3, 3]),
        request_ids=torch.tensor([0, 0, 0, 0, 0, 1]),
        pixel_values=(first := torch.zeros(8, 3, 14, 14)),
        grid_thws=grid,
    )
    dump |= {"pixel_values": torch.cat([first, first + second]), "grid_thws": grid.repeat(2, 1)}
    assert judged(dump, "kimi-k2.5").first_failure == failure


@pytest.mark.parametrize(("kept", "verdict"), [([0], "inconclusive"), ([0, -1], "pass")])
def test_logits_that_stop_short_do_not_answer_for_the_later_tokens(kept, verdict):
    model = kimi_ref.load("kimi-k2-tiny", torch.float32)
    dump = kimi_ref.trace(model, "logits", input_ids=ids(), logit_positions=torch.tensor(kept))
    assert judged(dump).verdict == verdict and judged(dump, partial=True).verdict == "pass"


def test_only_a_branch_earns_a_pass():
    dump, layer = kimi_ref.trace(port(), "all", input_ids=ids()), "model.layers.0."
    for taps in (["model.embed_tokens"], [f"{layer}input_layernorm", f"{layer}self_attn.q_b_proj"]):
        assert judged(only(dump, *taps)).verdict == "inconclusive"
        assert judged(only(dump, *taps), partial=True).verdict == "pass"
    attention = only(dump, f"{layer}self_attn.o_proj")
    assert judged(attention).verdict == judged(attention, layers=[0]).verdict == "pass"
    assert "branch of layer 1" in judged(attention, layers=[0, 1]).doubt
    one_module = {name: x for name, x in dump.items() if name.startswith("model.norm")}
    assert judged(one_module).verdict == "pass"


@pytest.mark.parametrize(
    ("tap", "name"),
    [("model.layers.2.self_attn", "model.layers.2.attention"), ("logits", "scores")],
)
def test_a_misnamed_tap_of_what_was_not_judged_leaves_no_pass(tap, name):
    whole = kimi_ref.trace(port(), input_ids=ids())
    dump = only(whole, "model.layers.0.input_layernorm", "model.layers.0.self_attn")
    assert name in judged(dump | {name: whole[tap]}).doubt
    assert judged(dump | {name: whole[tap]}, names={name: None}).verdict == "pass"
    assert judged(whole | {name: whole[tap]}).verdict == "pass"


@pytest.mark.parametrize("first", ["model.", "module."])
def test_one_tap_under_two_names_must_have_one_value(first):
    whole = kimi_ref.trace(port(), input_ids=ids())
    value = whole.pop("model.layers.1.self_attn")
    dump = whole | {f"{first}layers.1.self_attn": value}
    assert judged(dump | {"module.model.layers.1.self_attn": value}).verdict == "pass"
    assert judged(dump | {"module.model.layers.1.self_attn": 2 * value}).verdict != "pass"


@pytest.mark.parametrize("name", ["model.language_model", "language_model"])
def test_a_guess_that_does_not_fit_is_not_taken(name):
    dump = kimi_ref.trace(port("kimi-k2.5"), input_ids=ids())
    report = judged(dump | {name: dump["language_model.model.norm"]}, "kimi-k2.5")
    assert report.verdict == "pass" and name in report.summary()


@pytest.mark.parity
@pytest.mark.parametrize("mistake", [None, "zero", "one too far", "stuck"])
def test_transformers_generating_at_wrong_positions(mistake):
    from kimi_ref.backends.transformers import to_transformers

    def misplace(_, args, given):
        if mistake and given["input_ids"].shape[1] == 1:
            position = WRONG_POSITIONS[mistake](int(given["position_ids"][0, -1]))
            return args, given | {"position_ids": torch.tensor([[position]])}

    theirs = to_transformers(model("kimi-k2"))
    theirs.register_forward_pre_hook(misplace, with_kwargs=True)
    with kimi_ref.record(theirs) as dump:
        theirs.generate(ids(PROMPT), max_new_tokens=4, do_sample=False)
    assert judged(dump).first_failure == (mistake and "position_ids")


@pytest.mark.parity
@pytest.mark.parametrize(
    ("release", "failure"), [("kimi-k2", None), ("kimi-linear", "model.layers.0.self_attn")]
)
def test_transformers_packing_by_positions(release, failure):
    """Its attention keeps the documents apart, and its KDA does not."""
    from kimi_ref.backends.transformers import to_transformers

    with kimi_ref.record(theirs := to_transformers(model(release))) as dump:
        theirs(input_ids=ids(8, 2), position_ids=POSITIONS, use_cache=False)
    assert judged(dump, release).first_failure == failure
