"""What a model predicts at a micro-batch's labelled positions: all that a task's loss may ask for."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Head:
    """This rank's rows of the output projection, which start at token id `first_id`."""

    weight: Tensor
    first_id: int
    vocabulary: int
    group: dist.ProcessGroup | None


@dataclass(frozen=True)
class Predictions(ABC):
    hidden: Tensor  # [labels, hidden size]
    targets: Tensor  # [labels]; one of -100 has a log-probability of zero, and no gradient
    head: Head

    @abstractmethod
    def log_probs(self) -> Tensor:
        """The differentiable fp32 log-probability of each target."""

    def cross_entropy(self) -> Tensor:
        """The summed negative log-probability of the targets."""
        return -self.log_probs().sum()
