"""Has a trainer that assumes a GPU run on the CPU, over gloo. It fakes devices and streams."""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode


def _on_cpu(value):
    is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return torch.device("cpu") if is_gpu else value


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory, torch.Tensor.record_stream):
            return arguments[0]
        if function is torch.Tensor.type and len(arguments) == 1 and not options:
            return function(*arguments).replace("torch.", "torch.cuda.")
        options = {key: _on_cpu(x) for key, x in (options or {}).items() if key != "pin_memory"}
        return function(*map(_on_cpu, arguments), **options)


def pretend():
    cuda = torch.cuda
    cuda.current_device = lambda: "cpu"
    cuda.is_current_stream_capturing = lambda: False
    cuda.stream = lambda _: contextlib.nullcontext()
    for name in ("current_stream", "default_stream", "synchronize", "Stream", "Event", "nvtx"):
        setattr(cuda, name, mock.MagicMock())
    _Redirect().__enter__()
