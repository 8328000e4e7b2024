"""Reads and writes an adapter in PEFT's format, and merges it into the weights that it was trained on."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from conf.errors import UserError
from conf.schema import Peft
from models.adapters import HALVES, Adapter, quantised_weights
from models.checkpoint_files import StoredTensor, list_file
from models.families import Family
from models.matching import spellings_of
from models.processing import write_json
from models.saved_runs import AdapterShape
from ops import nf4

FOLDER = "adapter"
_CONFIG, _PREFIX = "adapter_config.json", "base_model.model."
_UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
# These move a part of the base weights into the adapter, which then suits no published checkpoint.
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")


def read_adapter(model: Any, family: Family, keys: Peft, usable: list[str]) -> Adapter:
    assert keys.path is not None
    files = [keys.path / f"adapter_model.{kind}" for kind in ("safetensors", "bin")]
    try:
        config = json.loads((keys.path / _CONFIG).read_bytes())
        r, alpha, kind = int(config["r"]), float(config["lora_alpha"]), config["peft_type"]
        tensors = list_file(files[not files[0].exists() and files[1].exists()])
    except (OSError, ValueError, LookupError, TypeError, RecursionError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"peft.path: {keys.path} holds no whole PEFT adapter ({repr(error)[:200]}). "
            f"Name the folder with {_CONFIG} and {files[0].name}."
        ) from None
    used = [key for key in _UNSUPPORTED if config.get(key)] + ["peft_type"] * (kind != "LORA")
    used += ["init_lora_weights"] * str(config.get("init_lora_weights")).startswith(_CHANGE_THE_BASE)
    stored: dict[str, StoredTensor] = {}
    for name in usable:
        *parts, outputs, inputs = model.get_submodule(name).weight.shape
        for half, shape in zip(HALVES, ((r, inputs), (math.prod(parts) * outputs, r)), strict=True):
            for key in (f"{_PREFIX}{spelt}.{half}.weight" for spelt in spellings_of(name, family)):
                if key in tensors and tensors[key].shape == shape:
                    stored[f"{name}.{half}"] = replace(
                        tensors.pop(key), parts=math.prod(parts) if half == "lora_B" else 1
                    )
    modules = [name for name in usable if all(f"{name}.{half}" in stored for half in HALVES)]
    if used or tensors or not 0 < len(stored) == 2 * len(modules):
        problem = f"it uses {used[0]}" if used else f"the model has no place for {min(tensors, default='its tensors')}"
        raise UserError(
            f"peft.path: {keys.path} is not a plain LoRA of this model's linear layers: {problem}. "
            "Check model.path, or merge the adapter with PEFT and set model.path to the result."
        )
    alpha *= math.sqrt(r) if config.get("use_rslora") else 1
    shape_of_all = AdapterShape(
        r=r, alpha=alpha, modules=modules, quantised=quantised_weights(model, family, keys, usable)
    )
    return Adapter(shape_of_all, keys.dropout, stored)


def write_adapter(shape: AdapterShape, tensors: Mapping[str, Tensor], base: str | None, folder: Path) -> None:
    folder.mkdir()
    named = {f"{_PREFIX}{name}.weight": tensor.flatten(0, -2).contiguous() for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "inference_mode": True}
    alpha = int(shape.alpha) if shape.alpha.is_integer() else shape.alpha
    write_json(folder / _CONFIG, config | {"r": shape.r, "lora_alpha": alpha, "target_modules": shape.modules})


def merged(name: str, weight: Tensor, shape: AdapterShape, tensors: Mapping[str, Tensor]) -> Tensor:
    """The weight as training saw it, in fp32."""
    weight = nf4.rounded(weight) if name in shape.quantised else weight
    layer = name.removesuffix(".weight")
    if f"{layer}.lora_A" not in tensors:
        return weight
    first, second = (tensors[f"{layer}.{half}"].to(weight.device) for half in HALVES)
    return weight.float().add(second @ first, alpha=shape.alpha / shape.r)
