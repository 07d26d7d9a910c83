import pytest
import torch

from kimi_ref.testing import KernelMismatch, check_kernel
from tests.testing.bugs import BUGS, DTYPES, quantised_by_its_maximum


@pytest.mark.parametrize("bug", BUGS)
def test_the_bug_is_found_and_shrunk(bug):
    """With nothing pinned, and in the precision that hides most."""
    mechanism, kernel, smallest = BUGS[bug]
    with pytest.raises(KernelMismatch) as caught:
        check_kernel(kernel, mechanism, dtype=DTYPES.get(bug, torch.bfloat16))
    assert {name: caught.value.case.choices[name] for name in smallest} == smallest
    assert ("the kernel raised" in str(caught.value)) == bug.startswith("32")


def test_row_19s_cache_passes_once_padding_is_left_out_of_its_maximum():
    def kernel(*args):
        return quantised_by_its_maximum(*args, padding_counts=False)

    assert len(check_kernel(kernel, "mla", dtype=torch.float16, padded=True, examples=5)) == 5
