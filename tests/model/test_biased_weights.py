"""Kimi-Linear's released code weighs its experts by the biased scores; K3's code does not."""

import torch

import kimi_ref
from kimi_ref.parity.mistakes import plant


def test_the_setting_weighs_by_the_biased_scores():
    x = torch.randn(9, 1, generator=torch.Generator().manual_seed(0)).double()
    for biased in (False, True):
        model = kimi_ref.load("kimi-linear-tiny", bias_in_weights=biased)
        router = model.decoder.layers[1].block_sparse_moe.gate
        tokens = x * router.weight[0]
        chosen, weights = router(tokens)
        scores = (tokens @ router.weight.T).sigmoid() + biased * router.e_score_correction_bias
        scores = scores.gather(1, chosen)
        expected = router.config.routed_scale * scores / scores.sum(1, keepdim=True)
        torch.testing.assert_close(weights, expected)


def test_a_port_of_that_code_fails_and_is_offered_the_setting():
    port = plant(kimi_ref.load("kimi-linear-tiny", torch.float32), "router-bias-in-weights")
    dump = kimi_ref.trace(port, input_ids=torch.arange(24)[None])
    report = kimi_ref.diff(kimi_ref.load("kimi-linear-tiny"), dump)
    assert report.verdict == "fail"
    assert "--set bias_in_weights=true" in str(report)
    meant = kimi_ref.load("kimi-linear-tiny", bias_in_weights=True)
    assert kimi_ref.diff(meant, dump).verdict == "pass"
