"""A call of matmul, and its checks.

torch.compile traces these, and in 2.6 it lacks `|` on dicts, `zip` of unequal lengths and a named
tuple's properties.
"""

import numbers
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from grouped_gemm.blaslt import epilogues
from grouped_gemm.blaslt.epilogues import DEFAULT
from grouped_gemm.runtime import checks as check

FP8 = (*check.FP8, *check.FNUZ)
_NARROW = (torch.bfloat16, torch.float16, torch.float32)
_SCALES = ("scale_a", "scale_b", "scale_out", "scale_aux")


class Arguments(NamedTuple):
    """In the order of SCHEMA."""

    a: Tensor
    b: Tensor
    c: Tensor | None
    bias: Tensor | None
    aux: Tensor | None
    scale_a: Tensor | None
    scale_b: Tensor | None
    scale_out: Tensor | None
    scale_aux: Tensor | None
    sizes: Tensor | None
    epilogue: str
    alpha: float
    beta: float
    out_dtype: torch.dtype
    aux_dtype: torch.dtype
    aux_amax: bool
    algorithm: int | None
    algorithm_name: str | None

    def batch(self) -> tuple[int, ...]:
        if self.sizes is not None or self.a.dim() == self.b.dim() == 2:
            return ()
        return tuple(torch.broadcast_shapes(self.a.shape[:-2], self.b.shape[:-2]))

    def extras(self) -> dict[str, object]:
        """What it asks for beyond scales and a bias, by argument."""
        epilogue = None if self.epilogue in (DEFAULT, "BIAS") else self.epilogue
        asked = {
            "epilogue": epilogue,
            "c": self.c,
            "alpha": None if self.alpha == 1 else self.alpha,
        }
        return {name: value for name, value in asked.items() if value is not None}

    def outputs(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of the result, and of what the epilogue returns."""
        batch, m, n = self.batch(), self.a.shape[-2], self.b.shape[-1]
        outputs = [((*batch, m, n), self.out_dtype)]
        for name in epilogues.find(self.epilogue).returns:
            dtype = {"relu_aux": torch.uint8, "gelu_aux": self.aux_dtype}.get(
                name, _wide(self.out_dtype)
            )
            outputs.append(
                ((*batch, *(size for _, size in epilogues.dimensions(name, m, n))), dtype)
            )
        return outputs + [((), torch.float32)] * self.aux_amax

    def names(self) -> tuple[str, ...]:
        """Of the outputs after the result."""
        return epilogues.find(self.epilogue).returns + ("gelu_aux_amax",) * self.aux_amax


SCHEMA = (
    "Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? aux, Tensor? scale_a, Tensor? scale_b, "
    "Tensor? scale_out, Tensor? scale_aux, Tensor? sizes, str epilogue, float alpha, float beta, "
    "ScalarType out_dtype, ScalarType aux_dtype, bool aux_amax, int? algorithm, str? algorithm_name"
)


def checked(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float | None = None,
    epilogue: str | None = None,
    bias: Tensor | None = None,
    relu_aux: Tensor | None = None,
    gelu_aux: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    aux_dtype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scale_out: Tensor | None = None,
    scale_aux: Tensor | None = None,
    aux_amax: bool = False,
    batch_sizes: Tensor | None = None,
    algorithm: int | str | None = None,
) -> Arguments:
    out_dtype = _check_types(a, b, out_dtype)
    inputs = {"bias": bias, "relu_aux": relu_aux, "gelu_aux": gelu_aux}
    scales = dict(zip(_SCALES, (scale_a, scale_b, scale_out, scale_aux), strict=True))
    if epilogue is None:
        epilogue = DEFAULT if bias is None else "BIAS"
    else:
        epilogues.check_name(epilogue)
    _check_presence(epilogue, inputs, aux_dtype)
    for name, number in (("alpha", alpha), ("beta", 1 if beta is None else beta)):
        if not isinstance(number, numbers.Real):
            raise TypeError(f"{name} is a {type(number).__name__}; expected a real number")
    if beta and c is None:
        raise ValueError(f"beta is {beta}, but c is None; expected a tensor for it to multiply")
    index, named = (None, algorithm) if isinstance(algorithm, str) else (algorithm, None)
    if named == "" or (index is not None and (type(index) is not int or not 0 <= index < 2**31)):
        raise ValueError(f"algorithm is {algorithm!r}; expected a name or an index in algorithms()")

    call = Arguments(
        *(a, b, c, bias, gelu_aux if relu_aux is None else relu_aux, scale_a, scale_b, scale_out),
        *(scale_aux, batch_sizes, epilogue, float(alpha), 1.0 if beta is None else float(beta)),
        *(out_dtype, aux_dtype or _wide(out_dtype), bool(aux_amax), index, named),
    )
    _check_scaling(call)
    given = {name: x for name, x in {"c": c, **inputs, **scales}.items() if x is not None}
    _check_tensors(call, given)
    return call


def _wide(dtype: torch.dtype) -> torch.dtype:
    """Beside an 8-bit result, the type of the other outputs."""
    return torch.bfloat16 if dtype.itemsize == 1 else dtype


def _check_scaling(call: Arguments) -> None:
    dtype = call.a.dtype
    if call.aux_dtype not in FP8:
        asked = {"scale_aux": call.scale_aux, "aux_amax": call.aux_amax or None}
        _refuse_given("no gelu_aux is returned in FP8", asked)
    elif dtype not in FP8:
        raise TypeError(f"aux_dtype is {call.aux_dtype}; expected FP8 only with FP8 operands")
    if dtype.itemsize > 1:
        scaled = {**{name: getattr(call, name) for name in _SCALES}, "batch_sizes": call.sizes}
        _refuse_given(f"the operands are {dtype}, and not FP8 or int8", scaled)
    elif dtype == torch.int8 or call.sizes is not None:
        _refuse_given("int8 and batch_sizes allow only scales and a bias", call.extras())
    elif call.extras() and call.out_dtype not in FP8:
        why = f"with {next(iter(call.extras()))}, the library scales only an FP8 result"
        _refuse_given(why, {"scale_out": call.scale_out})


def _check_types(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    check.tensor("a", a, (*check.FLOATS, *FP8, torch.int8))
    check.tensor("b", b, FP8 if a.dtype in FP8 else (a.dtype,))
    allowed: tuple[torch.dtype, ...] = check.result_types(a.dtype)
    if a.element_size() == 1:
        allowed = (*_NARROW, *(FP8 if a.dtype in FP8 else (torch.int8, torch.int32)))
    return check.out_dtype(out_dtype, allowed)


def _check_presence(
    epilogue: str, inputs: dict[str, Tensor | None], aux_dtype: torch.dtype | None
) -> None:
    _, takes, returns = epilogues.find(epilogue)
    for name in takes:
        if inputs[name] is None:
            raise ValueError(f"{name} is None; expected a tensor, which epilogue {epilogue} takes")
    spare = {name: value for name, value in inputs.items() if name not in takes}
    subject = "there is no epilogue" if epilogue == DEFAULT else f"epilogue {epilogue} takes none"
    _refuse_given(subject, spare)
    if "gelu_aux" not in returns:
        _refuse_given("no gelu_aux is returned", {"aux_dtype": aux_dtype})
    elif aux_dtype not in (None, *check.FLOATS, *FP8):
        raise TypeError(f"aux_dtype is {aux_dtype!r}; expected a float type")


def _refuse_given(why: str, arguments: Mapping[str, object]) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is given; expected none, since {why}")


def _check_tensors(call: Arguments, given: dict[str, Tensor]) -> None:
    a, b = call.a, call.b
    types = {"relu_aux": (torch.uint8,), "c": (a.dtype, call.out_dtype)}
    if call.out_dtype in FP8:
        types["c"] = (torch.bfloat16, torch.float16)
    types.update(dict.fromkeys(_SCALES, (torch.float32,)))
    for name, value in given.items():
        check.tensor(name, value, types.get(name, check.FLOATS))
    named = {"a": a, "b": b, **given}
    for name, value in named.items():
        check.device(name, value, a.device)
    check.detached(named, "blaslt.matmul")

    batch = _check_operand_shapes(call)
    m, n = a.shape[-2], b.shape[-1]
    for name, value in given.items():
        if name == "c":
            _check_broadcasts(name, value, [size for _, size in batch] + [m, n])
        elif name not in _SCALES:
            own = epilogues.dimensions(name, m, n)
            check.shape(name, value, own if value.dim() <= len(own) else batch + own)
        elif value.numel() != 1:
            check.shape(name, value, [] if call.sizes is None else batch)
    if call.out_dtype == torch.int32:
        _refuse_given("an int32 result holds the bare sums", given)


def _check_operand_shapes(call: Arguments) -> list[tuple[str, int]]:
    """Returns the dimensions that a bias has in front of its own, unless it is shared."""
    a, b = call.a, call.b
    if call.sizes is not None:
        check.shape("a", a, [("M", None), ("K", None)])
        check.shape("b", b, [("E", None), ("K", a.shape[1]), ("N", None)])
        check.batch_sizes(call.sizes, b.shape[0], a.device)
        _refuse_given(
            "each expert has its own", {"algorithm": call.algorithm_name or call.algorithm}
        )
        return [("E", b.shape[0])]
    check.shape("a", a, [("batch", None)] * (a.dim() - 2) + [("M", None), ("K", None)])
    check.shape("b", b, [("batch", None)] * (b.dim() - 2) + [("K", a.shape[-1]), ("N", None)])
    for i in range(3, min(a.dim(), b.dim()) + 1):
        if a.shape[-i] != b.shape[-i] and 1 not in (a.shape[-i], b.shape[-i]):
            raise ValueError(
                f"b has shape {list(b.shape)}; expected a batch that broadcasts with a's, "
                f"{list(a.shape[:-2])}"
            )
    return [("batch", size) for size in call.batch()]


def _check_broadcasts(name: str, value: Tensor, shape: list[int]) -> None:
    last = range(-value.dim(), 0)
    if value.dim() > len(shape) or [i for i in last if value.shape[i] not in (1, shape[i])]:
        raise ValueError(f"{name} has shape {list(value.shape)}; expected one that fits {shape}")
