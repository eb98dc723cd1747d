"""The compiled module, facts about the machine, and what every layer above needs."""

from grouped_gemm.runtime._extension import allocator, allows_tf32, call, kernels
from grouped_gemm.runtime._machine import Build, Machine, machine

__all__ = ["Build", "Machine", "allocator", "allows_tf32", "call", "kernels", "machine"]
