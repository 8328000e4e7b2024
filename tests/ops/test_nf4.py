import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ops import nf4


def test_it_agrees_with_bitsandbytes():
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = torch.randn(48, 512, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 0, 48)[:, None]
    codes, state = functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    packed = nf4.Packing.whole(weight.shape, torch.float32).pack(weight).view(torch.uint8)
    assert torch.equal(packed[:, 16:], codes.view(48, 256))
    # Theirs has exact scales here. Ours take 8 bits.
    torch.testing.assert_close(nf4.rounded(weight), functional.dequantize_4bit(codes, state), rtol=0.003, atol=0)


@given(st.integers(1, 300), st.integers(0, 299), st.integers(1, 300), st.sampled_from([torch.float32, torch.bfloat16]))
def test_any_columns_of_a_row_unpack_as_they_do_in_the_whole(width, start, count, dtype):
    weight = torch.randn(2, 3, width, generator=torch.Generator().manual_seed(width))
    weight[0, 0], weight[0, 1, :64] = 0, 0
    columns = slice(start % width, min(start % width + count, width))
    packing = nf4.Packing((slice(0, 2), slice(0, 3), columns), dtype)
    assert packing.pack(weight).shape == packing.shape
    assert torch.equal(packing.unpack(packing.pack(weight)), nf4.rounded(weight)[..., columns].to(dtype))
    assert not nf4.rounded(weight)[weight == 0].any()
