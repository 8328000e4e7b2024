"""What a model predicts at a micro-batch's labelled positions: all that a task's loss may ask for."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ops.collectives import sum_shards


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


@dataclass(frozen=True)
class FromLogits(Predictions):
    """For a model that runs its own head. Here `hidden` is its logits."""

    def log_probs(self) -> Tensor:
        return -F.cross_entropy(self.hidden.float(), self.targets, reduction="none")


@dataclass(frozen=True)
class Joined(Predictions):
    """A whole micro-batch's predictions, of which each rank in `group` has made `own`, from label `first` on."""

    own: Predictions
    first: int
    group: dist.ProcessGroup

    def log_probs(self) -> Tensor:
        later = len(self.targets) - self.first - len(self.own.targets)
        return sum_shards(F.pad(self.own.log_probs(), (self.first, later)), self.group)

    def cross_entropy(self) -> Tensor:
        return sum_shards(self.own.cross_entropy(), self.group)
