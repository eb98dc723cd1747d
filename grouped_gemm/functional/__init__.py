"""The public functions: each one's signature and checks, and its call of an op."""

from grouped_gemm.functional._activation import Activation, ActivationLike, resolve
from grouped_gemm.functional._balance import Aux, Balance, summed
from grouped_gemm.functional._gmm import gmm
from grouped_gemm.functional._layer import with_ready_factors
from grouped_gemm.functional._linear import linear
from grouped_gemm.functional._mlp import mlp
from grouped_gemm.functional._moe import Adapters, adapted_moe, factors_of, moe
from grouped_gemm.functional._permute import permute, unpermute, unpermute_gradients
from grouped_gemm.functional._router import Routing, route
from grouped_gemm.functional._sinkhorn import sinkhorn

__all__ = [
    "Activation",
    "ActivationLike",
    "Adapters",
    "Aux",
    "Balance",
    "Routing",
    "adapted_moe",
    "factors_of",
    "gmm",
    "linear",
    "mlp",
    "moe",
    "permute",
    "resolve",
    "route",
    "sinkhorn",
    "summed",
    "unpermute",
    "unpermute_gradients",
    "with_ready_factors",
]
