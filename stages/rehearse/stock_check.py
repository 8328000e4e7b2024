"""Compares a sharded run, step by step, with the stock model in one process."""

import inspect
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from conf.errors import RunError
from data.batch import Batch
from data.samples import Sample
from data.schedule import Step
from models.building import head_of, stored_tensors
from models.families import balancing_weight
from models.source import AdapterShape
from models.weights import stock_shape
from ops import nf4
from ops.low_rank import MAGNITUDE
from ops.predictions import FromLogits, Head, Predictions
from parallel.shards import gather
from parallel.tensor import showing
from training.callbacks import Callback, Result
from training.loop import Trainer
from training.tasks import Scored

TOLERANCE = 1e-4
_LEAST_LOSS = 0.1  # GRPO's is a sum of advantages, which cancel

log = logging.getLogger("upslope")


class StockCheck(Callback):
    """The stock model sees each sample alone, unpacked, and works out its own masks and positions."""

    def __init__(self, trainer: Trainer, stock: Any, pretrained: bool) -> None:
        """`stock` is the whole model on rank 0, and None elsewhere."""
        self.trainer, self.stage, self.stock, self.pretrained = trainer, trainer.engine.stage, stock, pretrained

    def on_gradients(self, step: Step, result: Result) -> None:
        mesh, parameters = self.stage.mesh, self.stage.own_parameters()
        weights = self._collect(self.stage.changing_weights())
        gradients = self._collect({name: p.grad for name, p in parameters.items() if p.grad is not None})
        own = sum(map(float, self.trainer.engine.predict(step.batches, self._plain_loss)))
        forward_only = sum(mesh.gather_from_replicas(own)) / step.labels
        batches = [batch for share in mesh.gather_from_replicas(step.batches) for batch in share]
        if self.stock is None:
            return
        if self.pretrained and result.number == 1 and not self.stage.has_adapter:
            self._require_equal(weights, self.stock, "after loading")
        self.pretrained = False  # a step may have several updates
        self.stock.load_state_dict(weights, strict=False)
        loss, plain = self._stock_backward(step, batches)
        expected = {name: p.grad for name, p in self.stock.named_parameters() if p.grad is not None}
        norm = sum(float(gradient.double().square().sum()) for gradient in expected.values()) ** 0.5
        errors = {
            "the loss": abs(result.loss - loss) / max(abs(loss), _LEAST_LOSS),
            "the forward-only loss": abs(forward_only - plain) / plain,
            "the gradient norm": abs(result.grad_norm - norm) / (norm or 1),
        } | _gradient_errors(gradients, expected)
        worst = max(errors, key=lambda name: errors[name])
        if not errors[worst] <= TOLERANCE:
            raise RunError(
                f"The rehearsal failed: at step {result.number}, {worst} differs from the stock model's by "
                f"{errors[worst]:.1e}, and {TOLERANCE:.0e} is allowed. Do not start the real run with this config."
            )
        log.info(
            f"  the loss, the grad norm and {len(expected)} gradients equal the stock model's "
            f"within {errors[worst]:.1e}"
        )

    def check_export(self, folder: Path) -> None:
        weights = self._collect(self.stage.changing_weights())
        if self.stock is None:
            return
        exported = type(self.stock).from_pretrained(folder, config=self.stock.config)
        if not self.stage.has_adapter:
            self._require_equal(weights, exported, "in the export")
            return
        self.stock.load_state_dict(weights, strict=False)
        for name, weight in exported.named_parameters():
            layer, _, key = name.rpartition(".")
            if not torch.allclose(weight, _adapted(self.stock.get_submodule(layer), key), atol=1e-6):
                raise RunError(f"The rehearsal failed: in the export, {name} is not the base's plus the adapter's.")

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

    def _plain_loss(self, predictions: Predictions) -> Tensor:
        """One that is above zero, and needs nothing of the task."""
        return predictions.logits().exp().sum() if self.stage.family.classifies else predictions.cross_entropy()

    def _stock_backward(self, step: Step, batches: list[Batch]) -> tuple[float, float]:
        """The task's loss on the stock model's logits, and the plain one."""
        self.stock.zero_grad()
        task, total, plain = self.trainer.task, 0.0, 0.0
        if sum(len(sample.ids) for batch in batches for sample in batch.samples) != step.tokens:
            raise RunError("The rehearsal failed: the micro-batches do not hold the step's rows.")
        for batch in (batch for batch in batches if batch.samples):
            logits, balancing = zip(*map(self._stock_forward, batch.samples), strict=True)
            targets = torch.cat([torch.from_numpy(sample.ids[sample.labelled]) for sample in batch.samples])
            predictions = FromLogits(torch.cat(logits), targets, Head(logits[0], 0, logits[0].shape[1], None))
            scored = task.loss(predictions, batch)
            loss = (scored.loss if isinstance(scored, Scored) else scored) / task.divisor(step)
            loss = loss + sum(balancing) / step.tokens
            if loss.requires_grad:
                loss.backward()
            total, plain = total + loss.item(), plain + self._plain_loss(predictions).item()
        return total, plain / step.labels

    def _stock_forward(self, sample: Sample) -> tuple[Tensor, Any]:
        ids, places = torch.from_numpy(sample.ids)[None], torch.from_numpy(sample.labelled).nonzero()[:, 0] - 1
        if self.stage.family.classifies:  # the last token only marks the place of the score
            return self.stock(input_ids=ids[:, :-1], use_cache=False).logits, 0.0
        shown, inputs = ids, {}
        if (vision := self.stage.vision) and sample.pictures:
            # A model may write the image token, which stock code would take for an image's. Only its embedding sees it.
            shown = ids.masked_fill(torch.from_numpy(vision.is_feature(sample.ids) & sample.labelled), 0)
            inputs = vision.stock_inputs([picture for _, picture in sample.pictures], shown)
        picks = "logits_to_keep" in inspect.signature(self.stock.forward).parameters
        embedding = self.stock.get_input_embeddings()
        with embedding.register_forward_pre_hook(lambda _, given: (ids,) if given[0] is shown else None):
            output = self.stock(
                input_ids=shown, use_cache=False, **inputs, **{"logits_to_keep": places} if picks else {}
            )
        return output.logits[0, slice(None) if picks else places], self._stock_balancing(output) * ids.numel()

    def _stock_balancing(self, output: Any) -> Any:
        config = self.stock.config.get_text_config()
        if not (weight := balancing_weight(self.stage.family, config)):
            return 0.0
        top_k = config.num_experts_per_tok
        losses = [load_balancing_loss_func((logits,), logits.shape[-1], top_k) for logits in output.router_logits]
        return weight * sum(losses) / len(losses)


def add_plain_adapter(stock: Any, shape: AdapterShape) -> None:
    """From its definition: each module runs its own code on a whole adapted weight."""
    for name, weight in stock.named_parameters():
        weight.requires_grad_(weight.requires_grad and shape.is_saved(name))
        if name in shape.quantised:
            weight.copy_(nf4.rounded(weight))
    for site in shape.sites:
        path, _, key = (site if site in shape.experts else f"{site}.weight").rpartition(".")
        module, is_transposed = stock.get_submodule(path), site in shape.transposed
        sizes, rank = getattr(module, key).shape, shape.rank_of(site)
        *experts, outputs, inputs = sizes[::-1] if is_transposed else sizes
        parts = {"lora_A": (*experts, rank, inputs), "lora_B": (*experts, outputs, rank)}
        parts |= {MAGNITUDE: (outputs, 1)} if shape.use_dora else {}
        names = [shape.parameter_of(site, part).rpartition(".")[2] for part in parts]
        for name, size in zip(names, parts.values(), strict=True):
            module.register_parameter(name, torch.nn.Parameter(torch.zeros(size)))
        _adapt(module, key, partial(_with_low_rank, module, names, shape.scale_of(site), is_transposed))
    for name, ids in shape.token_rows.items():
        owner = stock.get_submodule(name)
        owner.token_rows = torch.nn.Parameter(owner.weight[ids].clone())
        for user in (stock.get_input_embeddings(), head_of(stock)):
            if user.weight is owner.weight:
                _adapt(user, "weight", partial(_with_rows, owner, torch.tensor(ids)))


def _adapt(module: Any, key: str, change: Callable[[Tensor], Tensor]) -> None:
    vars(module).setdefault("changes", {})[key] = change
    stock_forward = module.forward

    def forward(*inputs: Any, **options: Any) -> Any:
        with showing(module, **{key: _adapted(module, key)}):
            return stock_forward(*inputs, **options)

    module.forward = forward


def _adapted(module: Any, key: str) -> Tensor:
    return vars(module).get("changes", {}).get(key, lambda weight: weight)(module._parameters[key])


def _with_low_rank(module: Any, names: list[str], scale: float, is_transposed: bool, weight: Tensor) -> Tensor:
    first, second, *magnitude = (getattr(module, name) for name in names)
    weight = (weight.T if is_transposed else weight) + scale * second @ first
    weight = weight * magnitude[0] / weight.detach().norm(dim=1, keepdim=True).clamp(min=1e-12) if magnitude else weight
    return weight.T if is_transposed else weight


def _with_rows(owner: Any, ids: Tensor, weight: Tensor) -> Tensor:
    return weight.index_copy(0, ids, owner.token_rows)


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
