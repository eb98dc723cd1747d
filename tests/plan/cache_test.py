"""A cached plan gives what a fresh one would: the same results, and the same errors."""

import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from grouped_gemm import gmm, linear, mlp, moe, plan, quantize
from grouped_gemm.plan import _cache
from layer_support import E, H, routing, weights
from support import BF16, FP32, Target, assert_same, each_device

CHANGES = {
    "fewer rows": lambda x: x[1:],
    "empty": lambda x: x[:0],
    "narrower": lambda x: x[..., :-8].contiguous(),
    "odd width": lambda x: x[..., :-1].contiguous(),
    "one more dimension": lambda x: x[None],
    "one less": lambda x: x[0],
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "transposed in memory": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "last two transposed": lambda x: x.mT.contiguous().mT if x.dim() > 1 else x,
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "fp16": torch.Tensor.half,
    "fp32": torch.Tensor.float,
    "fp64": torch.Tensor.double,
    "int32": torch.Tensor.int,
    "on the CPU": torch.Tensor.cpu,
    "a scalar": lambda x: x.flatten()[0],
    "sparse": torch.Tensor.to_sparse,
    "trains": lambda x: x.detach().requires_grad_(x.is_floating_point()),
    "a list": lambda x: x.tolist(),
    "missing": lambda x: None,
}


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except (TypeError, ValueError) as error:
        return repr(error)


def calls(device, rows=16):
    """Each function with good arguments."""
    target = Target(None, device, BF16)
    up, down, up_bias, down_bias = weights(target)
    x, (ids, w), sizes = target.randn(rows, H), routing(target, rows, 2), target.sizes([0, 0, 0, 0])
    sizes[2] = min(rows, 7)
    product = {"a": x, "b": up, "batch_sizes": sizes, "trans_b": True}
    layer = {"x": x, "up": up, "down": down, "up_bias": up_bias, "down_bias": down_bias}
    dense = {name: value if name == "x" else value[0] for name, value in layer.items()}
    routed = {"expert_ids": ids, "expert_weights": w}
    return {
        "gmm": (gmm, product | {"bias": up_bias}),
        "trans_a": (gmm, {"a": x, "b": x.clone(), "batch_sizes": sizes, "trans_a": True}),
        "out": (gmm, product | {"out": target.randn(rows, up.shape[1])}),
        "linear": (linear, {"x": x, "weight": up[0], "bias": up_bias[0], "activation": "geglu"}),
        "mlp": (mlp, layer | {"batch_sizes": sizes, "row_weights": w[:, 0].clone()}),
        "dense mlp": (mlp, dense),
        "moe": (moe, layer | routed),
        "int4 moe": (moe, layer | routed | {"up": quantize(up, "int4")}),
    }


each_call = pytest.mark.parametrize("name", calls("cpu"))


@pytest.fixture
def planned(monkeypatch):
    """The plans that are made."""
    made = []
    monkeypatch.setattr(_cache, "choose", lambda *x: made.append(plan.choose(*x)) or made[-1])
    return made


@each_device
@each_call
def test_an_earlier_call_changes_no_result_and_no_error(device, name):
    function, good = calls(device)[name]
    for argument in [key for key, value in good.items() if torch.is_tensor(value)]:
        for change, spoil in CHANGES.items():
            if device == "cuda" and change == "empty" and argument in ("a", "x"):
                continue  # sizes past the rows would stop the kernel
            changed = good | {argument: spoil(good[argument])}
            plan.clear()
            first = outcome(function, **changed)
            first = first if isinstance(first, str) else first.clone()
            plan.clear()
            function(**good)
            for _ in range(2):
                later = outcome(function, **changed)
                same = later == first if isinstance(first, str) else torch.equal(later, first)
                assert same, (argument, change, first, later)


@pytest.mark.parametrize("option", [{"backend": []}, {"out_dtype": []}, {"accumulate": True}])
def test_a_bad_option_is_named_after_a_good_call(option):
    function, good = calls("cpu")["gmm"]
    function(**good)
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(option))} is"):
        function(**good | option)


def test_the_limit_on_rows_holds_for_a_cached_plan():
    b, sizes, row = torch.ones(1, 4, 1), torch.tensor([1]), torch.ones(1, 4)
    gmm(row.expand(5, 4), b, sizes)
    with pytest.raises(ValueError, match="a has M = 1073741825"):
        gmm(row.expand(2**30 + 1, 4), b, sizes)


@each_device
@each_call
def test_new_row_counts_plan_nothing(device, name, planned):
    def step(rows):
        function, arguments = calls(device, rows)[name]
        if name == "out":
            return function(**arguments)
        y = function(
            **arguments | {(key := next(iter(arguments))): arguments[key].requires_grad_()}
        )
        y.backward(torch.ones_like(y))

    step(16)
    assert planned
    planned.clear()
    for rows in (2, 17, 40, 47):
        step(rows)
    assert not planned


def test_the_cache_is_bounded_and_holds_no_tensor(monkeypatch):
    monkeypatch.setattr(_cache, "MOST_SPECS", 5)
    for n in range(1, 12):
        tensors = torch.ones(3, 4), torch.ones(1, 4, n), torch.tensor([3])
        gmm(*tensors)
    assert len(_cache._runners) == 5
    references = [weakref.ref(x) for x in tensors]
    del tensors
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@each_device
def test_threads_share_plans_while_others_are_dropped(device, monkeypatch):
    monkeypatch.setattr(_cache, "MOST_SPECS", 3)
    work = [partial(f, **kw) for rows in (9, 30) for f, kw in calls(device, rows).values()]
    expected = [call().clone() for call in work]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda call: call(), work * 8)), expected * 8)


@each_device
def test_autocast_and_the_environment_still_choose(device, monkeypatch, steps):
    function, good = calls(device)["gmm"]
    function(**good)
    with torch.autocast(device, torch.float16):
        assert function(**good).dtype == torch.float16
    monkeypatch.setenv("GROUPED_GEMM_BACKEND", "torch")
    function(**good)
    assert steps[-1] == "torch.loop"


def test_the_switch_shows_each_new_plan_once(monkeypatch, capsys):
    monkeypatch.setenv("GROUPED_GEMM_SHOW_PLANS", "1")
    function, good = calls("cpu")["moe"]
    function(**good), function(**good)
    shown = capsys.readouterr().err
    assert shown.count(f"grouped_gemm plans layer(x bfloat16[T, {H}], up bfloat16[{E},") == 1
    assert "not hopper: it needs an NVIDIA GPU" in shown


def test_a_warning_comes_once(monkeypatch):
    monkeypatch.setattr(_cache, "choose", lambda *x: plan.choose(*x)._replace(warnings=["slow"]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in (1, 2):
            gmm(torch.ones(3, 4, dtype=FP32), torch.ones(1, 4, n), torch.tensor([3]))
    assert [str(warning.message) for warning in caught] == ["slow"]
