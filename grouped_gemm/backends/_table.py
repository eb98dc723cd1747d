"""Every product kernel, the fastest first."""

import torch

from grouped_gemm.backends import blaslt, cutlass, dense, grouped_mm, hopper, torch_loop
from grouped_gemm.backends._kernel import Kernel, Request
from grouped_gemm.runtime import Machine
from grouped_gemm.steps import Product, Weights

_MODULES = hopper, grouped_mm, cutlass, blaslt, torch_loop
DENSE_KERNELS = dense.KERNELS  # asked first
KERNELS = tuple(kernel for module in _MODULES for kernel in module.KERNELS)
# Each back end's kernel for plain weights, which says where it runs.
BACKENDS = {kernel.backend: kernel for kernel in KERNELS if kernel.weights is Weights.PLAIN}


def forced_backend(argument: object, variable: str | None = None) -> str | None:
    """The back end that the argument or else GROUPED_GEMM_BACKEND names, if either does."""
    source, name = "backend", argument
    if argument is None:
        source, name = "GROUPED_GEMM_BACKEND", variable or None
    if name is None or (isinstance(name, str) and name in BACKENDS):
        return name
    raise ValueError(f"{source} is {name!r}; expected one of {', '.join(BACKENDS)}")


def default_kernels(machine: Machine, dtype: torch.dtype, weights: Weights) -> list[Kernel]:
    fit = (x for x in KERNELS if x.weights is weights and not x.unfitness(machine, dtype))
    return [kernel for kernel in fit if not kernel.against_machine(machine)]


def fp8_kernel(request: Request, dtype: torch.dtype) -> Kernel | None:
    """For products of that type. If there is none, the plan warns."""
    machine = request.machine
    for kernel in (x for x in KERNELS if x.weights is Weights.FP8):
        unasked = None if request.forced else kernel.against_machine(machine)
        if not (request.against(kernel.backend) or unasked or kernel.unfitness(machine, dtype)):
            return kernel
    request.builder.warn(
        f"grouped_gemm runs these products in {dtype}, although precision is 'fp8'. Only "
        f"'hopper' has an FP8 kernel, and {hopper.against(request, dtype)}."
    )
    return None


def warn_if_slow(request: Request, product: Product, kernel: Kernel) -> None:
    """Of a kernel that was chosen by default."""
    machine, warn = request.machine, request.builder.warn
    if machine.is_nvidia and machine.sm == 90 and (fault := hopper.PLAIN.unavailability(machine)):
        warn(f"grouped_gemm is not using its fastest kernel, since {fault}.")
    native, dtype = grouped_mm.KERNEL, product.a.dtype
    is_blackwell = machine.is_nvidia and machine.sm // 10 == 10
    could_serve = is_blackwell and native.is_for(product) and dtype.itemsize == 2
    if could_serve and (fault := native.unfitness(machine, dtype)):
        warn(f"grouped_gemm is not using this GPU's fastest kernel, 'grouped_mm': {fault}.")
    if kernel.reads_sizes_on_host and machine.is_gpu and product.has_sizes_on_device:
        other = next(x for x in cutlass.KERNELS if x.is_for(product))
        warn(
            f"grouped_gemm is using the per-expert loop {kernel.backend!r}, which waits for the "
            "GPU on each call to read batch_sizes. 'cutlass' would read them there, but "
            f"{other.refusal(request, product.bare)}."
        )
