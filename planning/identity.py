"""What makes a job the same job, by content and not by path, and what a resume may change with a warning."""

import json
from pathlib import Path
from typing import Any

from models.checkpoint_files import StoredWeights
from planning.plan import Plan
from planning.resume import digest

_SAMPLED_TENSORS = 64
# Weights and config.json have entries of their own, and generation settings do not touch training.
_NOT_OF_THE_TOKENIZER = ("config.json", "generation_config.json")


def identity_of(plan: Plan) -> dict[str, Any]:
    settings = plan.settings
    identity = {
        "the data (data.path)": "#" + plan.store.digest,
        "data.max_length": settings.data.max_length,
        "data.shuffle": settings.data.shuffle,
        "train.global_batch_size": settings.train.global_batch_size,
        "model.pretrained": settings.model.pretrained,
        "model.freeze": sorted(set(settings.model.freeze)),
        "task": settings.task.model_dump(by_alias=True),
        "optimizer._target_": settings.optimizer.target,
    }
    if plan.model_files:
        config = json.dumps(plan.source.config, sort_keys=True).encode()
        identity["the model's config (model, model.path, model.config)"] = digest(config)
        identity["the tokenizer or the chat template (model.path, model.tokenizer_path)"] = _of_files(plan.model_files)
    if plan.weights:
        identity["the model's starting weights (model.path, model.revision)"] = _of_weights(plan.weights)
    return identity


def recipe_of(plan: Plan) -> dict[str, Any]:
    settings = plan.settings
    return {
        "the number of steps": plan.steps,
        "optimizer": settings.optimizer.arguments,
        "scheduler": settings.scheduler.model_dump(by_alias=True, exclude_unset=True),
        "train.max_grad_norm": settings.train.max_grad_norm,
        "train.precision": plan.placement.precision,
        "fp8": settings.fp8 and settings.fp8.model_dump(),
    }


def _of_files(folder: Path) -> str:
    return digest(*(path.read_bytes() for path in sorted(folder.iterdir()) if path.name not in _NOT_OF_THE_TOKENIZER))


def _of_weights(weights: StoredWeights) -> str:
    """The first rows of tensors from all over the model: any fine-tuning changes those."""
    tensors = [stored[0] for _, stored in sorted(weights.by_parameter.items())]
    sample = tensors[:: max(1, len(tensors) // _SAMPLED_TENSORS) | 1]
    return digest(*(tensor.read((slice(0, 1),)).float().numpy().tobytes() for tensor in sample))
