"""What machinery_test.py runs in a green context. Its argument is a file for the trace."""

import json
import sys
from pathlib import Path

import torch
from torch.cuda.green_contexts import GreenContext

from grouped_gemm import gmm, quantize
from support import KERNELS_HERE

SMS = 16
a, b = (torch.randn(shape, device="cuda").bfloat16() for shape in ((8192, 256), (4, 1024, 256)))
sizes, packed = torch.tensor([4000, 0, 192, 4000], device="cuda"), quantize(b, "int8")


def products():
    plain = [gmm(a, b, sizes, trans_b=True, backend=name) for name in [*KERNELS_HERE, "blaslt"]]
    return [*plain, gmm(a, packed, sizes, trans_b=True)]


expected = products()
context = GreenContext.create(num_sms=SMS, device_id=0)
context.set_context()
actual = products()
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    gmm(a, b, sizes, trans_b=True, backend=KERNELS_HERE[0])
    torch.cuda.synchronize()
context.pop_context()
torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.1)
assert torch.equal(actual[0], expected[0])

profile.export_chrome_trace(sys.argv[1])
events = json.loads(Path(sys.argv[1]).read_text())["traceEvents"]
blocks = max(event["args"]["grid"][0] for event in events if event.get("cat") == "kernel")
assert SMS // 2 <= blocks <= 2 * SMS, blocks
