"""Log-probabilities from the full logits."""

import torch.nn.functional as F
from torch import Tensor

from ops.collectives import enter_shards, sum_shards
from ops.predictions import Predictions


class FullLogits(Predictions):
    def log_probs(self) -> Tensor:
        head = self.head
        logits = F.linear(enter_shards(self.hidden, head.group), head.weight).float()
        ids_after = head.vocabulary - head.first_id - len(head.weight)
        logits = sum_shards(F.pad(logits, (head.first_id, ids_after)), head.group)
        return -F.cross_entropy(logits, self.targets, reduction="none")
