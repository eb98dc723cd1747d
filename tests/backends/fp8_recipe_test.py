"""The FP8 kernels' own arithmetic, run on the host against the recipe in torch's ops."""

import ctypes

import torch

from grouped_gemm import QuantizedWeight
from grouped_gemm.quant.formats import cast_lines
from support import BF16, FP16, assert_same


def address(x):
    return ctypes.c_void_p(x.data_ptr())


def test_every_peak_gets_the_references_scale(host_code):
    bits = torch.arange(2**15, dtype=torch.int16)
    peaks = torch.cat([bits.view(dtype).float() for dtype in (BF16, FP16)])
    found = torch.empty(len(peaks), 2)
    host_code.fp8_line_scales(address(peaks), len(peaks), address(found))
    expected = cast_lines(peaks[:, None])[1]
    torch.testing.assert_close(
        found, torch.cat([expected, 1 / expected], 1), equal_nan=True, rtol=0, atol=0
    )


def test_rows_are_cast_to_the_order_of_the_packed_weights(host_code):
    values = torch.randint(127, (16, 64), dtype=torch.uint8)
    weight = QuantizedWeight(values.view(torch.float8_e4m3fn), torch.ones(16), format="fp8")
    seen = weight.values.view(torch.uint8).view(4, 16, 16).transpose(0, 1)  # by feature and run
    order = [host_code.fp8_depth_at(place) for place in range(16)]
    assert_same(seen, values.view(16, 4, 16)[..., order])
