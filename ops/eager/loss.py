"""Log-probabilities from the full logits."""

import torch.nn.functional as F
from torch import Tensor

from ops.predictions import Predictions


class FullLogits(Predictions):
    def log_probs(self) -> Tensor:
        return -F.cross_entropy(self.logits(), self.targets, reduction="none")
