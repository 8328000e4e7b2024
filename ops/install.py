"""Puts the chosen operators into one model instance. Other instances of its class are untouched."""

from typing import Any

from transformers import AttentionInterface

from conf.schema import Operators
from ops.registry import implementation


def install_operators(model: Any, operators: Operators) -> None:
    if attention := implementation(operators, "attn_implementation"):
        # Under a name that has no mask function, transformers builds no mask.
        name = attention.__module__.replace(".", "_")
        AttentionInterface.register(name, attention)
        model.set_attn_implementation(name)
