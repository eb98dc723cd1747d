"""The namespace of our custom ops. Library.define costs the host far less than custom_op does."""

import torch

LIBRARY = torch.library.Library("grouped_gemm", "FRAGMENT")
