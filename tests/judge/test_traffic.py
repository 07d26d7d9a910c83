import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kimi_ref
from benchmarks.detection.inputs import traffic_inputs
from kimi_ref import MISTAKES, InputError, Segment, plant
from kimi_ref.text.cache import KDACache, MLACache
from tests.judge.runs import ids, model

TRAFFIC = traffic_inputs(model("kimi-k2").config)


@st.composite
def forests(draw):
    rows = draw(st.integers(1, 24))
    previous = [draw(st.just(n - 1) | st.integers(-1, n - 1)) for n in range(rows)]
    cuts = sorted(draw(st.sets(st.integers(1, rows))) | {0, rows})
    return torch.tensor(previous), torch.tensor(cuts).diff()


@pytest.mark.parametrize("release", ["kimi-k2", "kimi-k3.1"])
@settings(max_examples=6)
@given(forest=forests(), seed=st.integers(0, 9))
def test_a_row_s_value_depends_only_on_its_path(release, forest, seed):
    golden, (previous, passes) = model(release), forest
    tokens = ids(len(previous), seed=seed)
    inputs = {"input_ids": tokens, "previous_rows": previous, "step_lengths": passes}
    logits = kimi_ref.trace(golden, "logits", **inputs)["logits"][0]
    for leaf in set(range(len(previous))) - set(previous.tolist()):
        path = [leaf]
        while previous[path[0]] >= 0:
            path.insert(0, int(previous[path[0]]))
        torch.testing.assert_close(logits[path], golden(tokens[:, path]).logits[0])


@pytest.mark.parametrize(
    ("release", "precision", "taps"),
    [("kimi-k2", "float32", "standard"), ("kimi-k3.1", "bfloat16", "all")],
)
def test_honest_traffic_passes_and_leaves_no_serving_mechanism_idle(release, precision, taps):
    dump = kimi_ref.trace(model(release, precision), taps, **TRAFFIC)
    report = kimi_ref.diff(model(release), dump)
    assert report.verdict == "pass"
    idle = [line for line in report.idle if not line.startswith("far positions")]
    assert not any(w in line for line in idle for w in ("cache", "draft", "pack", "pad"))


@pytest.mark.parametrize(
    ("release", "mistake"),
    [("kimi-linear", name) for name, found in MISTAKES.items() if found.needs == "traffic"]
    + [
        ("kimi-linear", "conv-history-reversed"),
        ("kimi-k2", "cache-keeps-rejected-drafts"),
        ("kimi-k2", "multi-token-step-drops-cache"),
        ("kimi-k2", "positions-restart-each-step"),
    ],
)
def test_mistakes_are_named_in_traffic(release, mistake):
    port = plant(model(release, "bfloat16"), mistake)
    dump = kimi_ref.trace(port, ["*layers.0.input_layernorm", "*layers.0.self_attn"], **TRAFFIC)
    report = kimi_ref.diff(model(release), dump)
    assert report.first_failure == "model.layers.0.self_attn" and mistake in report.diagnosis


def speculate(port, commit=lambda cache: cache):
    """Twenty tokens, then drafts of four of which two are kept. The cache is cut by hand."""
    tokens, draws = ids(20), iter(range(1, 99))
    cache, kept = port(tokens).cache, 20
    for _ in range(3):
        drafts, positions = ids(4, seed=next(draws)), torch.arange(kept, kept + 4)[None]
        port(drafts, position_ids=positions, cache=cache)
        # A real port would keep a state for each draft. This one computes the kept ones again.
        cache = commit(port.unrecorded(drafts[:, :2], cache=cache).cache)
        kept += 2


def with_a_twin(release, precision):
    port = kimi_ref.load(f"{release}-tiny", getattr(torch, precision))
    vars(port)["unrecorded"] = model(release, precision)
    return port


def each_kda_cache(cache, change):
    layers = tuple(change(x) if isinstance(x, KDACache) else x for x in cache.layers)
    return cache._replace(layers=layers)


@pytest.mark.parametrize("release", ["kimi-k2", "kimi-k3.1"])
def test_honest_speculation_passes(release):
    with kimi_ref.record(port := with_a_twin(release, "bfloat16")) as dump:
        speculate(port)
    assert dump["previous_rows"][[20, 24, 28]].tolist() == [19, 21, 25]
    assert kimi_ref.diff(model(release), dump).verdict == "pass"


def test_a_history_that_is_committed_scrambled_is_located():
    def scrambled(cache):  # [tokens, channels] read as [channels, tokens]
        histories = (x.mT.reshape(x.shape) for x in cache[1:])
        return KDACache(cache.state, *histories)

    with kimi_ref.record(port := with_a_twin("kimi-linear", "bfloat16")) as dump:
        speculate(port, lambda cache: each_kda_cache(cache, scrambled))
    report = kimi_ref.diff(model("kimi-linear"), dump, diagnose=False)
    assert report.first_failure == "model.layers.0.self_attn"
    assert report.pattern[0] == (
        "first wrong at request 0, pass 2, position 22, just after rejected drafts"
    )


class RollsBack(torch.nn.Module):
    """Keeps its cache to itself, and cuts it back to the first position that it is given."""

    def __init__(self, port):
        super().__init__()
        self.model, self.lm_head, self.cache = port.model, port.lm_head, None
        vars(self)["port"] = port

    def forward(self, input_ids, position_ids):
        if cache := self.cache:
            keep = int(position_ids[0, 0])
            layers = tuple(MLACache(x.latent[:, :keep], x.shared_key[:, :keep]) for x in cache[1])
            layout = cache.layout._replace(sequences=cache.layout.sequences[:, :keep])
            cache = cache._replace(layout=layout, layers=layers)
        logits, self.cache = self.port(input_ids, position_ids=position_ids, cache=cache)
        return logits


def test_a_roll_back_is_read_from_the_positions_alone():
    port = RollsBack(kimi_ref.load("kimi-k2-tiny", torch.float32))
    with kimi_ref.record(port, taps="all") as dump:
        for n, (start, length) in enumerate([(0, 9), (9, 4), (10, 4), (14, 1), (12, 3)]):
            port(ids(length, 2, seed=n), torch.arange(start, start + length)[None])
    assert dump["request_ids"].unique().tolist() == [0, 1]
    assert kimi_ref.diff(model("kimi-k2"), dump).verdict == "pass"


def share_a_prefix(restore):
    """Two requests that share 64 tokens. The second starts from a cache saved by the first."""
    port, first = kimi_ref.load("kimi-linear-tiny", torch.bfloat16), ids(80)
    second = torch.cat([first[:, :64], ids(9, seed=1)], dim=1)
    calls = iter([Segment("a", 0, 64), Segment("a", 64, 16), Segment("b", 64, 9, second[0])])
    with kimi_ref.record(port, traffic=lambda _: [next(calls)]) as dump:
        saved = port(first[:, :64]).cache
        port(first[:, 64:], cache=saved)
        port(second[:, 64:], cache=restore(saved))
    return kimi_ref.diff(model("kimi-linear"), dump, layers=[0])


def test_a_state_that_was_never_saved_with_its_prefix_is_located_and_named():
    def unsaved(cache):
        return each_kda_cache(cache, lambda x: x._replace(state=torch.zeros_like(x.state)))

    assert share_a_prefix(lambda cache: cache).verdict == "pass"
    report = share_a_prefix(unsaved)
    assert report.first_failure == "model.layers.0.self_attn"
    assert report.diagnosis == ["kda-state-lost-with-prefix"]
    assert report.pattern[0] == (
        "first wrong at request 1, pass 2, position 64, "
        "just after the prefix that it takes from request 0"
    )


def test_images_go_to_the_requests_in_order_however_their_rows_interleave():
    golden, grids = model("kimi-k2.5"), torch.tensor([[1, 4, 4], [1, 2, 4]])
    pixels = torch.rand(24, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    media = golden.config.media_token_id
    prompts = [[5, media, media, media, media, 6], [7, media, media, 8]]
    rows = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (0, 4), (0, 5), (1, 3)]
    logits = kimi_ref.trace(
        golden,
        "logits",
        input_ids=torch.tensor([prompts[request][at] for request, at in rows]),
        previous_rows=torch.tensor([rows.index((r, at - 1)) if at else -1 for r, at in rows]),
        pixel_values=pixels,
        grid_thws=grids,
    )["logits"][0]
    for request, patches in enumerate(pixels.split([16, 8])):
        alone = golden(
            torch.tensor([prompts[request]]), pixel_values=patches, grid_thws=grids[[request]]
        )
        mine = [n for n, row in enumerate(rows) if row[0] == request]
        torch.testing.assert_close(logits[mine], alone.logits[0])


@pytest.mark.parametrize("grids", [[[1, 2, 4], [1, 2, 4]], [[1, 2, 4], [1, 4, 4]]])
def test_a_later_request_may_reach_the_tower_first(grids):
    golden, grids = model("kimi-k2.5"), torch.tensor(grids)
    media, sizes = golden.config.media_token_id, grids.prod(1).tolist()
    pixels = torch.rand(sum(sizes), 3, 14, 14, generator=torch.Generator().manual_seed(0))
    prompts = [torch.tensor([[5, *[media] * (size // 4), 6]]) for size in sizes]

    def judged(counted):
        port = kimi_ref.load("kimi-k2.5-tiny", torch.bfloat16)
        passes = iter([Segment(1 - n, 0, x.numel(), media=counted)] for n, x in enumerate(prompts))
        with kimi_ref.record(port, traffic=lambda _: next(passes)) as dump:
            for n, patches in enumerate(pixels.split(sizes)):
                port(prompts[n], pixel_values=patches, grid_thws=grids[[n]])
        return dict(dump), kimi_ref.diff(golden, dump, diagnose=False)

    dump, report = judged(counted=1)
    assert report.verdict == "pass" and dump["media_requests"].tolist() == [1, 0]
    report = judged(counted=0)[1]
    assert report.verdict == "inconclusive" and "Segment.media" in str(report)
    swapped = dump | {"media_requests": torch.tensor([0, 1])}
    if sizes[0] == sizes[1]:
        assert kimi_ref.diff(golden, swapped, diagnose=False).verdict == "fail"
    else:
        with pytest.raises(kimi_ref.InputError, match="a request with placeholders for it"):
            kimi_ref.diff(golden, swapped)


def test_what_a_drafter_reads_can_be_recorded_and_judged():
    port = kimi_ref.load("kimi-k3-tiny", torch.bfloat16)
    with kimi_ref.record(port, taps=["standard", "drafter"]) as dump:
        port(ids())
    wanted = kimi_ref.trace(port, "drafter", input_ids=ids()).keys()
    assert wanted <= dump.keys() and "language_model.model.norm.input" in wanted
    assert kimi_ref.diff(model(), dump).verdict == "pass"
    last_layer = dump[f"language_model.model.layers.{port.config.text.layers - 1}"]
    dump.add("language_model.model.norm.input", last_layer)  # without the last residual mix
    report = kimi_ref.diff(model(), dump, diagnose=False)
    assert report.first_failure == "language_model.model.norm.input"


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"previous_rows": [1, 0, 1]}, "in a circle"),
        ({"previous_rows": [-1, 0, 7]}, "row 2 follows row 7"),
        ({"previous_rows": [-1, -3, 1]}, "row 1 follows row -3"),
        ({"previous_rows": [2, -1, 1], "step_lengths": [1, 2]}, "not in its pass or"),
        ({"previous_rows": [-1, 0]}, "expected 3 values"),
        ({"previous_rows": [-1, 0, 1], "cu_seqlens": [0, 3]}, "can be no batch"),
        ({"request_ids": [0, 0, 1]}, "means nothing without previous_rows"),
    ],
)
def test_a_malformed_forest_is_refused(changed, message):
    inputs = {name: torch.tensor(value) for name, value in changed.items()}
    with pytest.raises(InputError, match=message):
        kimi_ref.trace(model("kimi-k2"), input_ids=ids(3), **inputs)
