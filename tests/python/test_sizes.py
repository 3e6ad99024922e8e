import pytest
import torch

import headrace
from headrace._native import dtype_argument, size_argument


def test_sizes_are_numbers_or_text():
    assert [size_argument(size) for size in (4096, 2e9, "1.5 GiB")] == [4096, 2 * 10**9, 3 * 2**29]
    assert size_argument("25%", 400) == 100


@pytest.mark.parametrize("size", ["plenty", -1, True, [4]])
def test_an_unreadable_size_is_a_value_error_of_ours(size):
    with pytest.raises(ValueError, match="200MB") as raised:
        size_argument(size)
    assert isinstance(raised.value, headrace.HeadraceError)


def test_dtypes_are_objects_or_names():
    assert dtype_argument("bf16") is dtype_argument(torch.bfloat16) is torch.bfloat16
