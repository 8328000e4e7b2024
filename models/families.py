"""What Upslope must know of each model family: module names and shard rules. Reading it imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from conf.errors import UserError, nearest
from conf.schema import Part

TINY_WIDTH = 64


@dataclass(frozen=True)
class Block:
    """A tensor-parallel block in a decoder layer."""

    columns: tuple[str, ...]  # projections split by output
    row: str  # the projection split by input, which ends the block


@dataclass(frozen=True)
class Tower:
    module: str
    layers: str
    projector: tuple[str, ...]
    adapter: str  # the class that turns pictures into this family's inputs and features
    tiny: Mapping[str, Any]  # the sizes in vision_config for a rehearsal's twin
    injections: str | None = None  # the list in vision_config with an entry for each decoder layer that gets features

    @property
    def roots(self) -> list[str]:
        """The outermost modules of the tower and its projector."""
        return [self.module, *(name for name in self.projector if not name.startswith(f"{self.module}."))]


_ATTENTION = Block(("q_proj", "k_proj", "v_proj"), "o_proj")
_MLP = Block(("gate_proj", "up_proj"), "down_proj")


@dataclass(frozen=True)
class Family:
    decoder: str = "model"  # the module that holds embed_tokens, layers and norm
    blocks: Mapping[str, Block] = field(default_factory=lambda: {"self_attn": _ATTENTION, "mlp": _MLP})
    head_norms: tuple[str, ...] = ()  # norms in a layer that see only one rank's heads
    zero_centred_norms: bool = False
    experts: str | None = None  # in a layer that has them, in place of the "mlp" block
    router: str | None = None
    tower: Tower | None = None

    @property
    def embedding(self) -> str:
        return f"{self.decoder}.embed_tokens"

    def layer_of(self, parameter: str) -> int | None:
        inside = parameter.removeprefix(f"{self.decoder}.layers.")
        return None if inside == parameter else int(inside.partition(".")[0])

    def is_split_by_tp(self, parameter: str) -> bool:
        if self.layer_of(parameter) is None:
            return parameter in (f"{self.embedding}.weight", "lm_head.weight")
        return self.is_of_experts(parameter) or any(
            parameter.endswith(f".{name}.{block.row}.weight")
            or any(f".{name}.{column}." in parameter for column in block.columns)
            for name, block in self.blocks.items()
        )

    def is_of_experts(self, parameter: str) -> bool:
        return self.experts is not None and f".{self.experts}." in parameter

    def part_of(self, parameter: str) -> Part:
        if self.tower and parameter.startswith(tuple(f"{module}." for module in self.tower.projector)):
            return "projector"
        return "vision" if self.tower and parameter.startswith(f"{self.tower.module}.") else "language"


_QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_QWEN_TOWER = Tower(
    module="model.visual",
    layers="model.visual.blocks",
    projector=("model.visual.merger",),
    adapter="models.vision.qwen3_vl.QwenVision",
    tiny={"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2, "out_hidden_size": TINY_WIDTH},
)

FAMILIES = {
    "llama": Family(),
    "qwen2": Family(),
    "qwen3": Family(head_norms=_QK_NORMS),
    "qwen3_moe": Family(head_norms=_QK_NORMS, experts="mlp.experts", router="mlp.gate"),
    "qwen3_vl": Family(
        decoder="model.language_model",
        head_norms=_QK_NORMS,
        tower=replace(
            _QWEN_TOWER,
            projector=("model.visual.merger", "model.visual.deepstack_merger_list"),
            adapter="models.vision.qwen3_vl.DeepStackVision",
            injections="deepstack_visual_indexes",
        ),
    ),
    # TP replicates the delta nets: their projection and convolution hold queries, keys and values in one tensor.
    "qwen3_5": Family(decoder="model.language_model", head_norms=_QK_NORMS, zero_centred_norms=True, tower=_QWEN_TOWER),
    "qwen3_5_text": Family(head_norms=_QK_NORMS, zero_centred_norms=True),
    "idefics3": Family(
        decoder="model.text_model",
        tower=Tower(
            module="model.vision_model",
            layers="model.vision_model.encoder.layers",
            projector=("model.connector",),
            adapter="models.vision.idefics3.Idefics3Vision",
            tiny={"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
            | {"attention_dropout": 0.0},
        ),
    ),
}


def balancing_weight(family: Family, text_config: Any) -> float:
    """The load-balancing loss's weight. As in stock transformers, `output_router_logits` switches it on."""
    return text_config.router_aux_loss_coef if family.experts and text_config.output_router_logits else 0.0


def family_of(config: Mapping[str, Any]) -> Family:
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise UserError(
            f'The model\'s config.json has model_type "{model_type}", which is not supported (the nearest is '
            f"{nearest(model_type, FAMILIES)}). Set model.path to a model of one of: {', '.join(FAMILIES)}."
        )
    if model_type == "idefics3" and config.get("text_config", {}).get("model_type", "llama") != "llama":
        raise UserError("Idefics3 is supported with a Llama decoder only. Set model.path to such a model.")
    if config.get("quantization_config"):
        raise UserError("The model's weights are quantised. Set model.path to its unquantised release.")
    return FAMILIES[model_type]
