"""The keys of the built-in tasks. Those of a user's own task are held against its signature alone."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from conf.values import Count, NonNegative, Positive, Section


class DpoKeys(Section):
    loss_type: Literal["sigmoid", "hinge", "ipo"]
    beta: Positive
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)]
    sft_weight: NonNegative
    cache_reference: bool


def _as_rewards(value: object) -> object:
    entries = value if isinstance(value, list) else [value]
    return [{"name": entry} if isinstance(entry, str) else entry for entry in entries]


class GrpoKeys(Section):
    rewards: Annotated[list[dict[str, Any]], Field(min_length=1), BeforeValidator(_as_rewards)]
    group_size: Annotated[int, Field(ge=2, le=2**12)]
    max_new_tokens: Count
    temperature: Positive
    top_p: Annotated[float, Field(gt=0, le=1)]
    updates: Count
    clip: Positive
    clip_high: Positive | None
    beta: NonNegative
    rollout_batch_size: Count
    sampler: str


TASK_KEYS: dict[str, type[Section]] = {"training.dpo.Dpo": DpoKeys, "training.grpo.Grpo": GrpoKeys}
