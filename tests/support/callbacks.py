"""Callbacks as a user would write them."""

import time

import torch.distributed as dist

from training.callbacks import Callback


class Perplexity(Callback):
    """The example in docs/observing.md."""

    def __init__(self, base=2.0):
        self.base = base

    def on_update(self, step, result):
        result.parts["perplexity"] = self.base**result.loss


class Stalls(Callback):
    def on_gradients(self, step, result):
        if result.number == 2 and dist.get_rank() == 1:
            time.sleep(300)
