"""The experts module, with its weights stacked."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor, nn

from grouped_gemm.functional import mlp
from grouped_gemm.integrations.megatron import _checkpoint
from grouped_gemm.integrations.megatron._config import (
    activation_of,
    check_config,
    check_launch,
    launch_option,
    optimizer_error,
)


class _NoMuon:
    """As a parameter's `use_muon`. Muon takes only matrices, and would leave ours to Adam."""

    def __bool__(self) -> bool:
        raise optimizer_error("Muon")


class _Stack(nn.Module):
    """One projection of all local experts. Tensor parallelism cuts a matrix along `dim`."""

    def __init__(
        self, config: Any, shape: tuple[int, int, int], dim: int, stride: int, is_expert: bool
    ) -> None:
        super().__init__()
        self.dim, self.stride = dim, stride
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        options: Any = {"device": device, "dtype": config.params_dtype}
        self.weight: Any = nn.Parameter(torch.empty(shape, **options))
        self.bias = (
            nn.Parameter(torch.zeros(shape[:2], **options)) if config.add_bias_linear else None
        )
        each: Any
        for each in self.parameters():
            is_cut = each is self.weight or dim == 0
            layers.set_tensor_model_parallel_attributes(
                each, is_cut, dim + 1 if is_cut else -1, stride
            )
            each.allreduce, each.use_muon = not is_expert, _NoMuon()

    def initialize(self, config: Any, expert: int, method: Any, group: Any) -> None:
        """With the random numbers that Megatron's own linear would draw."""
        matrix = self.weight.data[expert]
        if not config.use_cpu_initialization:
            layers._initialize_affine_weight_gpu(matrix, method, self.dim, self.stride, True)
            return
        whole = list(matrix.shape)
        whole[self.dim] *= group.size()
        options = {"params_dtype": matrix.dtype, "rank": group.rank(), "world_size": group.size()}
        layers._initialize_affine_weight_cpu(
            matrix, *whole, matrix.shape[self.dim], self.dim, method, self.stride, **options
        )

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        for key in [key for key in state if key.startswith(f"{prefix}_extra_state")]:
            del state[key]
        super()._load_from_state_dict(state, prefix, *rest)


class Experts(SequentialMLP):
    """For MoESubmodules' `experts`. use_grouped_gemm describes the options.

    Of its base it takes nothing but the type, by which Megatron's FSDP knows experts.
    """

    def __init__(
        self,
        num_local_experts: int,
        config: Any,
        pg_collection: Any,
        name: str | None = None,
        *,
        precision: str | None = None,
        portable: bool = True,
        fsdp: bool | None = None,
    ) -> None:
        MegatronModule.__init__(self, config=config)
        self.portable = portable
        self.fsdp = bool(launch_option("use_megatron_fsdp") if fsdp is None else fsdp)
        self.groups = groups = pg_collection.ep, pg_collection.expt_tp, pg_collection.expt_dp
        self.num_local_experts, self.precision, ranks = (
            num_local_experts,
            precision,
            groups[1].size(),
        )
        check_config(config, precision, ranks)
        check_launch(portable)
        if self.fsdp and ranks > 1:
            raise ValueError("fsdp is True; expected an expert_tensor_parallel_size of 1 with it")
        self.activation = activation_of(config)
        hidden, parts = config.moe_latent_size or config.hidden_size, 1 + config.gated_linear_unit
        inner, rest = divmod(config.moe_ffn_hidden_size, ranks)
        if rest:
            raise ValueError(
                f"moe_ffn_hidden_size is {config.moe_ffn_hidden_size}; expected a multiple of the "
                f"expert_tensor_parallel_size, {ranks}"
            )
        is_expert = groups[0].size() > 1 or ranks != config.tensor_model_parallel_size
        count = num_local_experts
        up = _Stack(config, (count, parts * inner, hidden), 0, parts, is_expert)
        down = _Stack(config, (count, hidden, inner), 1, 1, is_expert)
        for expert in range(count if config.perform_initialization else 0):
            up.initialize(config, expert, config.init_method, groups[1])
            down.initialize(config, expert, config.output_layer_init_method, groups[1])
        self._stacks = up, down
        if self.fsdp:
            # Its checkpoints tell ranks' experts apart by this number, to which they add the
            # rank's first. And they would cut a `linear_fc1` in two, as one expert's gate and up.
            self.local_experts = nn.ModuleList([nn.ModuleDict({"fc1": up, "fc2": down})])
        else:
            self.linear_fc1, self.linear_fc2 = up, down

        self._hooks: list[Callable[[], object]] = []
        self._waiting: tuple[deque[Any], ...] = deque(), deque()  # by weight and microbatch
        for weight in self._weights() if config.delay_wgrad_compute else ():
            weight.skip_backward_post_hook = True

    def forward(
        self,
        rows: Tensor,
        tokens_per_expert: Tensor,
        probs: Tensor,
        output_buffer: Tensor | None = None,
        grad_input_buffer: Tensor | None = None,
    ) -> tuple[Tensor, None]:
        config, weights = self.config, self._weights()
        self._check_wrapping(weights[0])
        row_weights = probs.reshape(-1) if probs.dtype == rows.dtype else probs.reshape(-1).float()
        if config.moe_apply_probs_on_input:
            rows = (row_weights.unsqueeze(1) * rows).to(rows.dtype)
        buffers = None
        if config.gradient_accumulation_fusion or config.delay_wgrad_compute:
            buffers = [partial(self._in_backward, index) for index in range(2)]
        y = mlp(
            rows,
            weights[0],
            weights[1],
            tokens_per_expert,
            up_bias=self._stacks[0].bias,
            down_bias=self._stacks[1].bias,
            activation=self.activation,
            row_weights=None if config.moe_apply_probs_on_input else row_weights,
            grad_buffers=buffers,
            out=output_buffer,
            # It is for the gradient of the rows as they came.
            input_grad_out=None if config.moe_apply_probs_on_input else grad_input_buffer,
            precision=self.precision,
        )
        return y, None

    def backward_dw(self) -> None:
        """The weight gradients of the earliest microbatch that still lacks them."""
        if not any(self._waiting):
            return
        for weight, waiting in zip(self._weights(), self._waiting, strict=True):
            if waiting and self.config.gradient_accumulation_fusion:
                weight.grad = _add_to_main_grad(weight, waiting.popleft())
            elif waiting:
                is_first = weight.grad is None
                weight.grad = torch.empty_like(weight) if is_first else weight.grad
                waiting.popleft()(weight.grad, accumulate=not is_first)
        for hook in self._hooks:
            hook()

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], object]) -> None:
        self._hooks.append(hook)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        return _checkpoint.sharded_state_dict(self, prefix, sharded_offsets, metadata or {})

    def _weights(self) -> tuple[Any, Any]:
        return self._stacks[0].weight, self._stacks[1].weight

    def _check_wrapping(self, weight: Any) -> None:
        """In a loop of the user's own, only these marks tell what has taken the weights."""
        if getattr(weight, "expert_tp", False):
            raise optimizer_error("one for matrices, such as SOAP or Lion")
        if hasattr(weight, "__fsdp_param__"):
            self._require_fsdp_names()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__" and "FsdpModule" in [kind.__name__ for kind in value.__mro__]:
            self._require_fsdp_names()  # that is how version 2 of Megatron's FSDP takes a module
        super().__setattr__(name, value)

    def _require_fsdp_names(self) -> None:
        if not self.fsdp:
            raise ValueError(
                "the model is under Megatron's FSDP, whose checkpoints need other names for the "
                "experts' weights; expected use_grouped_gemm(spec, fsdp=True)"
            )

    def _in_backward(self, index: int, add: Callable[..., None]) -> Tensor | None:
        if self.config.delay_wgrad_compute:
            self._waiting[index].append(add)
            return None
        return _add_to_main_grad(self._weights()[index], add)


def _add_to_main_grad(weight: Any, add: Callable[..., None]) -> Tensor | None:
    """Returns what Megatron's DDP wants in the gradient's place, for its hooks to run."""
    if hasattr(weight, "__fsdp_param__"):
        weight.main_grad = weight.get_main_grad()
    add(weight.main_grad, accumulate=not getattr(weight, "overwrite_main_grad", False))
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    return (torch.zeros_like if getattr(weight, "zero_out_wgrad", False) else torch.empty_like)(
        weight
    )
