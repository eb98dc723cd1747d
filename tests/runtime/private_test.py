"""What we need of each private name of torch's. A new torch that fails here says what to mend."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from grouped_gemm.runtime import private
from support import torchrun


def leaf():
    return torch.ones(2, requires_grad=True)


class Counting(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.calls += 1
        return function(*arguments, **options or {})


def test_every_name_has_a_test():
    own = {name for name in vars(private) if not name.startswith("_")}
    imported = {"operator", "os", "Callable", "torch", "Tensor", "forward_ad", "function"}
    imported |= {"importlib", "Any"}
    assert own - imported == set(re.findall(r"private\.(\w+)", Path(__file__).read_text()))


@pytest.mark.gpu
def test_the_device_the_stream_and_the_allocator():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_device() == torch.cuda.current_device()
        assert private.current_stream(private.current_device()) == stream.cuda_stream
    x = private.empty_on_gpu((2, 3), (1, 2), torch.half)
    assert (x.shape, x.stride(), x.dtype, x.is_cuda) == ((2, 3), (1, 2), torch.half, True)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a torch for GPUs")
def test_a_gpu_build_has_the_names_for_gpus():
    functions = private.current_device, private.current_stream, private.empty_on_gpu
    assert all(map(inspect.isbuiltin, functions))


def test_the_settings(monkeypatch):
    for value in (False, True):
        torch.use_deterministic_algorithms(value)
        assert private.is_deterministic() is value
    assert private.variable(b"GROUPED_GEMM_BACKEND") is None
    monkeypatch.setenv("GROUPED_GEMM_BACKEND", "torch")
    assert private.variable(b"GROUPED_GEMM_BACKEND") == b"torch"


@pytest.mark.parametrize(
    ("sees", "scope"),
    [
        (private.has_function_modes, Counting),
        (lambda: not private.has_only_default_devices(), Counting),
        (private.is_profiled, torch.profiler.profile),
        (private.dispatch_modes, lambda: FlopCounterMode(display=False)),
        (private.in_forward_mode, forward_ad.dual_level),
    ],
)
def test_a_scope_that_watches(sees, scope):
    with scope():
        assert sees()
    assert not sees()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("sees", "run"),
    [
        (private.has_transforms, lambda f, x: torch.vmap(f)(x)),
        # torch 2.16 still has the tracer, but not its public name.
        (private.is_jit_tracing, lambda f, x: torch.jit._trace.trace(f, x, check_trace=False)),
    ],
)
def test_a_transform_that_watches(sees, run):
    seen = [sees()]
    run(lambda x: seen.append(sees()) or x + 1, torch.ones(2))
    assert seen == [False, True]


def test_a_default_device_is_a_function_mode_that_we_can_pass():
    with torch.device("cpu"):
        assert private.has_function_modes() and private.has_only_default_devices()
    with Counting() as mode, private.without_function_modes():
        torch.ones(1)
    assert mode.calls == 0


def test_the_profiler_shows_a_name():
    with torch.profiler.profile() as profile, private.profiled("ours", [torch.ones(1)]):
        pass
    assert "ours" in [event.name for event in profile.events()]


def test_dynamo_leaves_an_untraced_function_alone():
    ask = private.untraced(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: x + ask(), backend="eager")(torch.zeros(1)) == 0


def test_a_single_level_function_records_under_a_transform():
    class Double(private.SingleLevelFunction):
        _compiled_autograd_key = staticmethod(private.compiled_autograd_key)
        forward = staticmethod(lambda ctx, x: x + 0)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    def double(x):
        with private.single_level():
            return Double.apply(x).sum()

    assert torch.func.grad(double)(torch.ones(2)).tolist() == [2, 2]


def test_nothing_is_recorded_below_autograd():
    x = leaf()
    with private.below_autograd():
        view = x[:1]
    assert not view.requires_grad and private.base(view) is None


def test_forward_mode_turns_off():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.ones(1), torch.ones(1))
        for mode in (False, True):
            with private.forward_mode(mode):
                y = x * 2
            assert (forward_ad.unpack_dual(y).tangent is not None) == mode


def asking(question):
    """A leaf, its product with another, and a list for the answers from within backward passes."""
    a, b, answers = leaf(), leaf(), []
    y = (a * 1) * (b * 1)
    y.register_hook(lambda _: answers.append(question([x for x, _ in y.grad_fn.next_functions])))
    return a, y.sum(), answers


def test_what_the_engine_says_of_its_pass():
    def question(nodes):
        runs = list(map(private.will_run, nodes))
        return private.is_retained(), private.is_plain_backward(), runs, private.backward_id()

    a, y, answers = asking(question)
    torch.autograd.grad(y, a, retain_graph=True)
    y.backward()
    assert [x[:3] for x in answers] == [(True, False, [True, False]), (False, True, [True, True])]
    assert len({answers[0][3], answers[1][3], private.backward_id()}) == 3
    assert private.backward_id() == -1


def test_a_callback_runs_after_the_pass():
    late = []
    a, y, _ = asking(lambda _: private.after_backward(lambda: late.append(a.grad)))
    y.backward()
    assert late[0].tolist() == [1, 1]


def test_facts_about_a_tensor():
    x = torch.ones(2)
    before = private.version(x)
    assert private.version(x.add_(1)) > before
    assert private.base(x[:1]) is x
    assert private.has_storage(x) and not private.has_storage(x.to_sparse())
    assert private.is_zeros(torch._efficientzerotensor(2)) and not private.is_zeros(x * 0)


def test_a_wrapper_gets_its_ops():
    class Wrapper(torch.Tensor):
        __torch_function__ = private.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, op, types, arguments=(), options=None):
            seen.append((private.schema(op).name, len(private.tree_leaves(arguments[0]))))
            return op(*private.tree_map(lambda _: torch.ones(3), arguments[:1]))

    seen, x = [], private.make_wrapper(Wrapper, (3,), dtype=torch.float32, device="cpu")
    assert type(torch.cat([x, x])) is torch.Tensor
    assert seen == [("aten::cat", 2)]


def test_the_ops():
    private.assert_on_device(torch.tensor(True), "so")
    with pytest.raises(RuntimeError, match="not so"):
        private.assert_on_device(torch.tensor(False), "not so")
    both = [torch.tensor([3.0, 4.0]).half(), torch.ones(1).half()]
    private.foreach_mul_(both, torch.tensor(2.0))
    norms = torch.stack(private.foreach_norm(both, 2, torch.float32))
    assert (norms.tolist(), norms.dtype) == ([10, 2], torch.float32)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="its grouped op has no CPU side")
def test_the_grouped_op_takes_each_groups_end():
    b, ends = torch.arange(2.0).view(2, 1, 1).repeat(1, 4, 4), torch.tensor([1, 3]).int()
    assert private.grouped_mm(torch.ones(3, 4), b, ends)[:, 0].tolist() == [0, 4, 4]


COLLECTIVE = """
import torch
from grouped_gemm.runtime import private

torch.distributed.init_process_group("gloo")
name = torch.distributed.group.WORLD.group_name
gathered = torch.ops._c10d_functional.all_gather_into_tensor(torch.arange(2), 1, name)
print(private.wait(gathered).tolist())
print(private.time_limit(torch.distributed.group.WORLD, torch.device("cpu")))
"""
SYMMETRIC = """
assert private.has_symmetric_memory(device := torch.device("cuda", 0))
memory, handle = private.symmetric_bytes(512, device, torch.distributed.group.WORLD)
handle.barrier(0, 1000)
print(memory.fill_(1).sum().item(), 0 <= memory.data_ptr() - handle.buffer_ptrs[0] < 2**21)
"""


def test_a_collective_is_waited_for_within_its_groups_time_limit(tmp_path):
    (tmp_path / "rank.py").write_text(COLLECTIVE)
    assert torchrun(1, tmp_path / "rank.py").splitlines()[-2:] == ["[0, 1]", "1800.0"]


@pytest.mark.gpu
@pytest.mark.skipif(torch.__version__ < "2.9", reason="sharded experts then use all-to-all")
def test_symmetric_memory(tmp_path):
    (tmp_path / "rank.py").write_text(COLLECTIVE + SYMMETRIC)
    assert torchrun(1, tmp_path / "rank.py").splitlines()[-1] == "512 True"


def test_the_type_of_an_op():
    assert isinstance(torch.ops.aten.add.Tensor, private.Overload)
