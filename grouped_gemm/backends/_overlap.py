"""What a kernel may do while the one before it ends: see csrc/cutlass_extensions/overlap.cuh."""

from grouped_gemm.steps import Builder, Launch, Value

# The argument that holds each one's rows. None of them writes sizes or zeroes tile counters, and
# each lets the next kernel start only once those are written.
_RESULTS = {
    "fp8.cast_rows": "values",
    "hopper.activate": "out",
    "hopper.fp8_activate": "out",
    "hopper.quantized": "out",
}


def sizes_are_ready(builder: Builder, rows: Value) -> bool:
    """Whether they are, from the very start of a next launch that takes those rows.

    The last launch must have made the rows. Then it ran a kernel, since they are not empty.
    """
    last = builder.instructions[-1] if builder.instructions else None
    if not isinstance(last, Launch) or last.name not in _RESULTS or builder.is_empty(rows):
        return False
    return last.arguments[_RESULTS[last.name]] == rows
