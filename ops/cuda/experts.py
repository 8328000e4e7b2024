"""A mixture of experts as one sort and two of PyTorch's grouped matrix products, which a CPU has too."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.eager.experts import Activation, count_tokens


def run_experts(
    hidden: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, activation: Activation
) -> Tensor:
    order = chosen.flatten().argsort(stable=True)
    ends = count_tokens(chosen, len(down)).sum(0).cumsum(0, dtype=torch.int32)
    gate, up = F.grouped_mm(hidden[order // chosen.shape[1]], gate_up.transpose(1, 2), offs=ends).chunk(2, -1)
    rows = F.grouped_mm(activation(gate) * up, down.transpose(1, 2), offs=ends)
    return (rows[order.argsort()].unflatten(0, chosen.shape) * shares[..., None]).sum(1)
