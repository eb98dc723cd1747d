"""The words that the plan and the back ends share: values, steps, and what they are turned into."""

from grouped_gemm.steps._activation import NAMED, Activation, derivative, parts
from grouped_gemm.steps._builder import Arguments, Builder, Launch, Run
from grouped_gemm.steps._groups import Groups, Rows
from grouped_gemm.steps._layer import Layer
from grouped_gemm.steps._router import SCORES, Routed, Rule
from grouped_gemm.steps._steps import (
    Activate,
    Adapter,
    Differentiate,
    Ending,
    Fusion,
    Product,
    Quantized,
    Scaled,
    Sorted,
    Weight,
    Weights,
    as_stack,
    weight,
)
from grouped_gemm.steps._value import ROWS, TOKENS, Count, Value, dense_strides

__all__ = [
    "NAMED",
    "ROWS",
    "SCORES",
    "TOKENS",
    "Activate",
    "Activation",
    "Adapter",
    "Arguments",
    "Builder",
    "Count",
    "Differentiate",
    "Ending",
    "Fusion",
    "Groups",
    "Launch",
    "Layer",
    "Product",
    "Quantized",
    "Routed",
    "Rows",
    "Rule",
    "Run",
    "Scaled",
    "Sorted",
    "Value",
    "Weight",
    "Weights",
    "as_stack",
    "dense_strides",
    "derivative",
    "parts",
    "weight",
]
