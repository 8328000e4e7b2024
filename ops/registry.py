"""Which implementations each operator has. Reading the table imports no torch."""

from typing import Any

from hydra.utils import get_object

from conf.errors import invalid_choice
from conf.schema import Operators

# Each operator's implementations by name. None leaves the stock transformers code in place.
IMPLEMENTATIONS: dict[str, dict[str, str | None]] = {key: {"eager": None} for key in Operators.model_fields}
IMPLEMENTATIONS["attn_implementation"] |= {"sdpa": "ops.portable.attention.attend"}
IMPLEMENTATIONS["cross_entropy_loss_implementation"] = {
    "eager": "ops.eager.loss.FullLogits",
    "chunked": "ops.portable.loss.Chunked",
}


def check_choices(operators: Operators) -> None:
    for key, choice in operators:
        if choice not in IMPLEMENTATIONS[key]:
            raise invalid_choice(f"ops_implementation.{key}", choice, IMPLEMENTATIONS[key])


def implementation(operators: Operators, key: str) -> Any:
    """The chosen implementation of an operator, or None for the stock one."""
    path = IMPLEMENTATIONS[key][getattr(operators, key)]
    return path and get_object(path)
