"""transformers keeps any key that it is given, so a `model.config` key could be accepted and do nothing."""

from typing import Any

from transformers.modeling_rope_utils import RopeParameters

from conf.errors import UserError, unknown_key
from models.building import parse_config
from models.source import Source

_OLD_ROPE_KEYS = ("rope_theta", "rope_scaling")
_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
_ROPE_OPTIONS = (*RopeParameters.__annotations__, "type", "mrope_interleaved")


def check_overrides(source: Source) -> None:
    written, overrides = _flatten(source.base_config), _flatten(source.overrides)
    known = written.keys() | _flatten(parse_config(source.base_config).to_dict())
    for key in [key for key in known if key.endswith("rope_parameters")]:
        old = {key.replace("rope_parameters", name) for name in _OLD_ROPE_KEYS}
        known = known - old if key in written else known | old
    known |= {f"{key}.{option}" for key in known if key.endswith(_ROPE_SECTIONS) for option in _ROPE_OPTIONS}
    if "text_config" in overrides and "text_config" not in written:
        known = {key for key in known if not key.startswith("text_config.")}  # one would replace all the flat keys
        overrides.pop("text_config")
    for key in overrides:
        if key.rpartition(".")[2] in ("dtype", "torch_dtype"):
            raise UserError(f"model.config.{key} has no effect. Set train.precision, which the export follows too.")
        if key not in known:
            raise unknown_key(f"model.config.{key}", [f"model.config.{name}" for name in known])
    parsed = parse_config(source.config)
    flat = _flatten(parsed.to_dict())
    _check_rope_takes_effect(overrides, _flatten(parsed.get_text_config().to_dict()) | flat)
    for key in (key for key in overrides if key.endswith(("router_aux_loss_coef", "aux_loss_alpha"))):
        if overrides[key] and not getattr(parsed.get_text_config(), "output_router_logits", False):
            switch = key.rpartition(".")[0] + "." * ("." in key) + "output_router_logits"
            raise UserError(f"model.config.{key} has no effect by itself. Add model.config.{switch}=true.")


def _check_rope_takes_effect(overrides: dict[str, Any], parsed: dict[str, Any]) -> None:
    """A rotary option has several spellings, and one that config.json uses may outrank the user's."""
    for key, value in overrides.items():
        *path, option = key.split(".")
        if path and path[-1] in _ROPE_SECTIONS:
            path.pop()
        elif option != "rope_theta":
            continue
        found = parsed.get(".".join([*path, "rope_parameters", "rope_type" if option == "type" else option]))
        if found != value:
            raise UserError(
                f"model.config.{key}={value} would have no effect: the model's {option} would be {found}. "
                "Spell the key as the model's config.json does (rope_theta, rope_scaling or rope_parameters)."
            )


def _flatten(config: dict[Any, Any]) -> dict[str, Any]:
    """Every section and value, by its dotted key."""
    flat = {str(key): value for key, value in config.items()}
    for key, section in config.items():
        if isinstance(section, dict):
            flat |= {f"{key}.{name}": value for name, value in _flatten(section).items()}
    return flat
