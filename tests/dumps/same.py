import torch


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name].dtype == value.dtype, name
        assert torch.equal(found[name].double(), value.double()), name
        if hasattr(found, "shape"):
            assert found.shape(name) == value.shape, name
