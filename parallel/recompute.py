"""Activation recomputation."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute_in_backward(layer: nn.Module) -> None:
    """Keep only the layer's inputs. Unlike a wrapper module, this leaves its weights' names alone."""
    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
