"""The words that the plan and the back ends share: values, steps, and what they are turned into."""

from grouped_gemm.steps._activation import NAMED, Activation, derivative, parts
from grouped_gemm.steps._builder import Builder, Launch, Run
from grouped_gemm.steps._router import SCORES, Routed, Rule
from grouped_gemm.steps._steps import (
    Activate,
    Differentiate,
    Ending,
    Fusion,
    Product,
    Quantized,
    Routing,
    Rows,
    Weights,
    as_stack,
)
from grouped_gemm.steps._value import ROWS, TOKENS, Count, Value, dense_strides

__all__ = [
    "NAMED",
    "ROWS",
    "SCORES",
    "TOKENS",
    "Activate",
    "Activation",
    "Builder",
    "Count",
    "Differentiate",
    "Ending",
    "Fusion",
    "Launch",
    "Product",
    "Quantized",
    "Routed",
    "Routing",
    "Rows",
    "Rule",
    "Run",
    "Value",
    "Weights",
    "as_stack",
    "dense_strides",
    "derivative",
    "parts",
]
