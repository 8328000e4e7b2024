"""Compares a sharded run, step by step, with the stock model in one process."""

import inspect
import logging
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from conf.errors import RunError
from data.feed import Step
from data.images import decode_picture
from models.building import stored_tensors
from models.families import balancing_weight
from models.matching import stock_shape
from parallel.shards import gather
from training.callbacks import Callback, Result
from training.loop import Trainer

TOLERANCE = 1e-4

log = logging.getLogger("upslope")


class StockCheck(Callback):
    """The stock model sees each sample alone, unpacked, and works out its own masks and positions."""

    def __init__(self, trainer: Trainer, stock: Any, pretrained: bool) -> None:
        """`stock` is the whole model on rank 0, and None elsewhere."""
        self.trainer, self.stage, self.stock, self.pretrained = trainer, trainer.engine.stage, stock, pretrained

    def on_gradients(self, step: Step, result: Result) -> None:
        parameters = self.stage.own_parameters()
        weights = self._collect(self.stage.own_weights())
        gradients = self._collect({name: p.grad for name, p in parameters.items() if p.grad is not None})
        log_probs = sum(float(part.sum()) for part in self.trainer.engine.log_probs(step.batches))
        layout = self.stage.mesh.layout
        forward_only = -sum(self.stage.mesh.exchange(log_probs)) / layout.tp / layout.cp / step.labels
        if self.stock is None:
            return
        if result.number == 1 and self.pretrained:
            self._require_equal(weights, self.stock, "after loading")
        self.stock.load_state_dict(weights, strict=False)
        loss, cross_entropy = self._stock_backward(step)
        expected = {name: p.grad for name, p in self.stock.named_parameters() if p.grad is not None}
        norm = sum(float(gradient.double().square().sum()) for gradient in expected.values()) ** 0.5
        errors = {
            "the loss": abs(result.loss - loss) / loss,
            "the forward-only loss": abs(forward_only - cross_entropy) / cross_entropy,
            "the gradient norm": abs(result.grad_norm - norm) / (norm or 1),
        } | _gradient_errors(gradients, expected)
        worst = max(errors, key=lambda name: errors[name])
        if not errors[worst] <= TOLERANCE:
            raise RunError(
                f"The rehearsal failed: at step {result.number}, {worst} differs from the stock model's by "
                f"{errors[worst]:.1e}, and {TOLERANCE:.0e} is allowed. Do not start the real run with this config."
            )
        log.info(
            f"  the loss, the norm and {len(expected)} gradients equal the stock model's within {errors[worst]:.1e}"
        )

    def check_export(self, folder: Path) -> None:
        weights = self._collect(self.stage.own_weights())
        if self.stock is not None:
            self._require_equal(
                weights, type(self.stock).from_pretrained(folder, config=self.stock.config), "in the export"
            )

    def _require_equal(self, weights: dict[str, Tensor], model: Any, when: str) -> None:
        for name, parameter in stored_tensors(model).items():
            if not torch.equal(weights[name], parameter):
                raise RunError(f"The rehearsal failed: {when}, {name} differs from what stock transformers reads.")

    def _collect(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Whole tensors from all stages, on rank 0."""
        mesh = self.stage.mesh
        whole = {name: gather(tensor).view(stock_shape(name, tensor.shape)) for name, tensor in tensors.items()}
        parts: Any = [None] * mesh.layout.world_size if self.stock is not None else None
        dist.gather_object(whole if mesh.leads_stage else {}, parts)
        return {name: tensor for part in parts or () for name, tensor in part.items()}

    def _stock_backward(self, step: Step) -> tuple[float, float]:
        """The loss, and the cross-entropy in it."""
        self.stock.zero_grad()
        total = total_cross_entropy = 0.0
        for sample in (sample for size in step.sizes for sample in self.trainer.feed.loader.samples(size.row)):
            ids, labels = torch.from_numpy(sample.ids)[None], torch.from_numpy(sample.labelled).nonzero()[:, 0]
            images = [decode_picture(picture) for _, picture in sample.pictures]
            inputs = self.stage.vision.stock_inputs(images, ids) if self.stage.vision and images else {}
            picks = "logits_to_keep" in inspect.signature(self.stock.forward).parameters
            output = self.stock(
                input_ids=ids, use_cache=False, **inputs, **{"logits_to_keep": labels - 1} if picks else {}
            )
            cross_entropy = (
                F.cross_entropy(output.logits[0, slice(None) if picks else labels - 1], ids[0, labels], reduction="sum")
                / step.labels
            )
            loss = cross_entropy + self._stock_balancing(output) * ids.numel() / step.tokens
            if loss.requires_grad:
                loss.backward()
            total, total_cross_entropy = total + loss.item(), total_cross_entropy + cross_entropy.item()
        return total, total_cross_entropy

    def _stock_balancing(self, output: Any) -> Any:
        config = self.stock.config.get_text_config()
        if not (weight := balancing_weight(self.stage.family, config)):
            return 0.0
        top_k = config.num_experts_per_tok
        losses = [load_balancing_loss_func((logits,), logits.shape[-1], top_k) for logits in output.router_logits]
        return weight * sum(losses) / len(losses)


def _gradient_errors(gradients: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    # Some gradients are zero in theory, a key bias's for one. Their rounding noise is no scale to measure by.
    least_scale = TOLERANCE * max((float(gradient.abs().max()) for gradient in expected.values()), default=0.0)
    return {
        f"the gradient of {name}": float((gradients[name] - expected[name]).abs().max())
        / max(float(expected[name].abs().max()), least_scale)
        if name in gradients and name in expected
        else float("inf")
        for name in gradients | expected
    }
