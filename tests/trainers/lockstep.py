"""Trains a trainer's own module, and holds ours to it at every step."""

import datetime
import os

import torch
import torch.distributed as dist

# One rank takes the GPU, if there is one.
DEVICE = "cuda" if torch.cuda.is_available() and os.environ["WORLD_SIZE"] == "1" else "cpu"
dist.init_process_group(
    "gloo" if DEVICE == "cpu" else "cpu:gloo,cuda:nccl", timeout=datetime.timedelta(seconds=60)
)
RANK, RANKS = dist.get_rank(), dist.get_world_size()
STEPS = 20
# As the loss falls, a router's gradient is a small difference of large terms.
FP8 = {"tolerance": 0.2, "least": 0.04}


def error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def lockstep(theirs, ours, run, tolerance, least=0.0, steps=STEPS, views=None):
    """run(module, batch) does both passes, and returns the loss and the inputs' gradients.

    Ours takes their parameters anew at each step, since a rounding can change a token's experts.
    `views` gives a module's parameters or gradients, in an order and shapes that both share.
    """
    views = views or (lambda module, of: [of(p) for p in module.parameters()])
    losses, largest = [], 0.0
    for step in range(steps):
        with torch.no_grad():
            for target, source in zip(
                *(views(m, lambda p: p) for m in (ours, theirs)), strict=True
            ):
                target.copy_(source)
        results = []
        for module in (ours, theirs):
            module.zero_grad()
            results.append([*run(module, step % 3), *views(module, gradient)])
        errors = [error(*pair) for pair in zip(*results, strict=True)]
        assert all(each <= tolerance for each in errors), (step, errors)
        largest = max(largest, *errors)
        losses.append(results[1][0].item())
        with torch.no_grad():
            for parameter in theirs.parameters():
                parameter -= 2e-3 * gradient(parameter).sign()
    assert largest >= least
    assert steps < STEPS or losses[-2] < losses[0], losses


def gradient(parameter):
    return parameter.main_grad if hasattr(parameter, "main_grad") else parameter.grad


def draw(step, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(100 * step + RANK)
    return torch.randn(shape, generator=generator).to(DEVICE, dtype).requires_grad_()


def finish():
    print("passed", flush=True)
