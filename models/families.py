"""What Upslope must know of each model family: module names and shard rules. Reading it imports no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from conf.errors import UserError
from conf.schema import Part

TINY_WIDTH = 64
NOISE_KEY = re.compile("dropout|pdrop|layerdrop|drop_path|jitter|noise")  # of a config
SCORE = "score"  # a sequence classifier's head
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")  # a config has one of these keys
# What a module computes, and so which kernel may run in its place.
Site = Literal[
    "linear", "norm", "zero_centred_norm", "gated_norm", "mlp", "layer", "experts", "own_experts", "delta_net",
    "attention", "rotary", "rotary_pairs", "rotary_half_angles", "rotary_paired_angles",
]  # fmt: skip


@dataclass(frozen=True)
class Block:
    """A tensor-parallel part of a layer, by the last names of its projections."""

    columns: tuple[str, ...]  # split by output
    rows: tuple[str, ...]  # split by input
    sliced: tuple[str, ...] = ()  # its own weights, such as sinks, which stay whole while a rank uses its part


@dataclass(frozen=True)
class Tower:
    module: str
    layers: str
    projector: tuple[str, ...]
    adapter: str  # the class that turns pictures into this family's inputs and features
    tiny: Mapping[str, Any]  # the sizes in vision_config for a rehearsal's twin
    injections: str | None = None  # the list in vision_config with an entry for each decoder layer that gets features
    blocks: Mapping[str, Block] = field(default_factory=dict)  # for parallel.shard_tower
    sees_whole_images: bool = False  # in the decoder, an image's tokens attend to its later ones too
    has_one_size: bool = False  # it resizes every image to the same square, so data.max_pixels cannot act
    takes_clips: bool = False  # its adapter then has `limit_clips`

    @property
    def roots(self) -> list[str]:
        """The outermost modules of the tower and its projector."""
        return [self.module, *(name for name in self.projector if not name.startswith(f"{self.module}."))]


_ATTENTION = Block(("q_proj", "k_proj", "v_proj"), ("o_proj",))
_MLP = Block(("gate_proj", "up_proj", "gate_up_proj"), ("down_proj",))  # with experts, their router and shared ones
_BLOCKS = {"self_attn": _ATTENTION, "mlp": _MLP}


@dataclass(frozen=True)
class Family:
    decoder: str = "model"
    # These five are the decoder's children.
    embed: str = "embed_tokens"
    before: tuple[str, ...] = ()  # with weights, such as learnt positions
    layers: str = "layers"
    after: tuple[str, ...] = ("norm",)
    mlps: tuple[str, ...] = ("mlp",)  # of a layer
    layers_return_tuples: bool = False
    untold: tuple[str, ...] = ()  # a layer's attention, if the layer does not pass its other keywords on to it
    blocks: Mapping[str, Block] = field(default_factory=lambda: _BLOCKS)
    fused: Mapping[str, int] = field(default_factory=dict)  # projections that hold several, and how many
    zero_centred_norms: bool = False
    interleaved_rotary: bool = False
    experts: str | None = None  # in a layer that has them
    router: str | None = None
    router_bias: str | None = None  # the router's buffer that is moved against its experts' load
    tower: Tower | None = None
    renames: tuple[tuple[str, str], ...] = ()  # a part of a weight's name here, and in files; the published one first
    stored_experts: tuple[str, str, str] | Literal["transposed", "fused"] = ("gate_proj", "up_proj", "down_proj")
    variant: str | None = None  # the module that builds a model which transformers lacks
    head: str = "lm_head"
    # The rest is for a model with no line in FAMILIES.
    runs_whole: str | None = None  # why it has no description, and so runs by its own code
    sites: Mapping[str, Site] | None = None  # by `site_key`. None: the modules' class names tell
    own_code: Mapping[str, str] = field(default_factory=dict)  # operators that no kernel computes, and why
    attention_options: tuple[str, ...] = ()  # those of "softcap" and "s_aux" that its attention is given
    gathered: tuple[str, ...] = ()  # a layer's linear ones outside `blocks`: TP splits their outputs, and joins them
    idle: tuple[str, ...] = ()  # modules that text does not pass through

    @property
    def is_described(self) -> bool:
        return self.runs_whole is None

    @property
    def is_derived(self) -> bool:
        return self.sites is not None

    @property
    def is_written(self) -> bool:
        return self.is_described and not self.is_derived

    @property
    def layer_list(self) -> str:
        return f"{self.decoder}.{self.layers}"

    @property
    def splits_experts(self) -> bool:
        """Whether TP does."""
        return self.experts is not None and self.experts.partition(".")[0] in self.blocks

    @property
    def classifies(self) -> bool:
        """Its head gives a sequence a score, and is too small to split."""
        return self.head == SCORE

    @property
    def embedding(self) -> str:
        return f"{self.decoder}.{self.embed}"

    def layer_of(self, name: str) -> int | None:
        inside = name.removeprefix(f"{self.layer_list}.")
        return None if inside in (name, "") else int(inside.partition(".")[0])

    def block_of(self, name: str, shard_tower: bool = False) -> Block | None:
        """The tensor-parallel block that a weight or a module lies in."""
        in_tower = shard_tower and self.tower is not None and name.startswith(f"{self.tower.layers}.")
        blocks = self.tower.blocks if self.tower and in_tower else self.blocks
        match = re.search(r"\.\d+\.(\w+)\.", name) if in_tower or self.layer_of(name) is not None else None
        return blocks.get(match[1]) if match else None

    def is_gathered(self, parameter: str) -> bool:
        return self.layer_of(parameter) is not None and name_in_layer(parameter).rpartition(".")[0] in self.gathered

    def is_split_by_tp(self, parameter: str, shard_tower: bool = False) -> bool:
        if self.is_gathered(parameter):
            return not parameter.endswith(".lora_A")
        if (block := self.block_of(parameter, shard_tower)) is None:
            of_vocabulary = (f"{self.embedding}.weight", f"{self.embedding}.lora_A", f"{self.head}.weight")
            of_head = (f"{self.head}.lora_B", f"{self.head}.bias")
            return parameter in (*of_vocabulary, *of_head) and parameter != f"{SCORE}.weight"
        *_, module, kind = parameter.split(".")
        by_output, by_input = module in block.columns and kind != "lora_A", module in block.rows
        by_units = self.is_of_experts(parameter) and kind not in ("gate_up_proj_lora_A", "down_proj_lora_B")
        return by_units or by_output or (by_input and kind in ("weight", "lora_A"))

    def is_of_experts(self, parameter: str) -> bool:
        return self.experts is not None and f".{self.experts}." in parameter

    def part_of(self, parameter: str) -> Part:
        if self.tower and parameter.startswith(tuple(f"{module}." for module in self.tower.projector)):
            return "projector"
        towers = (self.tower.module,) if self.tower else self.idle
        return "vision" if f"{parameter}.".startswith(tuple(f"{module}." for module in towers)) else "language"


def name_in_layer(name: str) -> str:
    return re.sub(r"^.*?\.\d+(\.|$)", "", name)


def site_key(name: str, module: object) -> str:
    """The same for a module's counterparts in the other layers."""
    return f"{name_in_layer(name)}:{type(module).__name__}"


_MOE: dict[str, Any] = {"experts": "mlp.experts", "router": "mlp.gate"}
_QWEN_TOWER = Tower(
    module="model.visual",
    layers="model.visual.blocks",
    projector=("model.visual.merger",),
    adapter="models.vision.qwen.Qwen3Vision",
    tiny={"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2, "out_hidden_size": TINY_WIDTH},
    takes_clips=True,
)
_QWEN2_VL = Family(
    decoder="model.language_model",
    renames=(("model.language_model.", "model."), ("model.visual.", "visual.")),
    tower=replace(
        _QWEN_TOWER,
        adapter="models.vision.qwen.QwenVision",
        tiny={"embed_dim": 32, "depth": 2, "num_heads": 2, "hidden_size": TINY_WIDTH},
    ),
)
_QWEN3_VL = Family(
    decoder="model.language_model",
    tower=replace(
        _QWEN_TOWER,
        projector=("model.visual.merger", "model.visual.deepstack_merger_list"),
        adapter="models.vision.qwen.DeepStackVision",
        injections="deepstack_visual_indexes",
    ),
)
_QWEN3_5_TEXT = Family(
    blocks=_BLOCKS | {"linear_attn": Block(("in_proj_z", "in_proj_b", "in_proj_a"), ("out_proj",))},
    zero_centred_norms=True,
)
_QWEN3_5 = replace(_QWEN3_5_TEXT, decoder="model.language_model", tower=_QWEN_TOWER)
_GLM = Family(fused={"gate_up_proj": 2}, interleaved_rotary=True)
_DEEPSEEK = Family(
    blocks=_BLOCKS | {"self_attn": Block(("q_proj", "q_b_proj", "kv_b_proj"), ("o_proj",))},
    interleaved_rotary=True,
    **_MOE,
)
_LLAVA = Family(
    decoder="model.language_model",
    renames=(
        ("model.language_model.", "language_model.model."),
        ("lm_head.", "language_model.lm_head."),
        ("model.multi_modal_projector.", "multi_modal_projector."),
        ("model.vision_tower.", "vision_tower.vision_model."),
        ("model.vision_tower.", "vision_tower."),
        ("model.vision_tower.", "model.vision_tower.vision_model."),
    ),
)
_CLIP_TOWER = Tower(
    module="model.vision_tower",
    layers="model.vision_tower.encoder.layers",
    projector=("model.multi_modal_projector",),
    adapter="models.vision.llava.LlavaVision",
    tiny={"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    | {"attention_dropout": 0.0},
    blocks={"self_attn": Block(_ATTENTION.columns, ("out_proj",)), "mlp": Block(("fc1",), ("fc2",))},
    has_one_size=True,
)

FAMILIES = {
    # These two could be derived. Their lines spare the commonest jobs a proof, and the quick checks torch.
    "llama": Family(),
    "qwen3": Family(),
    "mixtral": Family(renames=((".mlp.", ".block_sparse_moe."),), stored_experts=("w1", "w3", "w2"), **_MOE),
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": replace(
        _QWEN2_VL,
        tower=replace(
            _QWEN_TOWER,
            adapter="models.vision.qwen.WindowedVision",
            tiny={**_QWEN_TOWER.tiny, "fullatt_block_indexes": [1]},
        ),
    ),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": replace(_QWEN3_VL, stored_experts="transposed", **_MOE),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5_TEXT,
    "qwen3_5_moe": replace(_QWEN3_5, **_MOE),
    "qwen3_5_moe_text": replace(_QWEN3_5_TEXT, **_MOE),
    "glm": _GLM,
    "glm4": _GLM,
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": replace(_DEEPSEEK, router_bias="e_score_correction_bias"),
    "baichuan": Family(
        blocks=_BLOCKS | {"self_attn": Block(("W_pack",), ("o_proj",))}, fused={"W_pack": 3}, variant="models.baichuan"
    ),
    "llava": replace(_LLAVA, tower=_CLIP_TOWER),
    "gemma3": replace(
        _LLAVA,
        zero_centred_norms=True,
        tower=replace(_CLIP_TOWER, adapter="models.vision.gemma3.Gemma3Vision", blocks={}, sees_whole_images=True),
    ),
    "internvl": replace(
        _LLAVA,
        renames=tuple(pair for pair in _LLAVA.renames if "vision_model" not in pair[1]),
        tower=replace(
            _CLIP_TOWER,
            layers="model.vision_tower.encoder.layer",
            adapter="models.vision.internvl.InternVLVision",
            has_one_size=False,
            blocks={},
        ),
    ),
    "idefics3": Family(
        decoder="model.text_model",
        tower=replace(
            _CLIP_TOWER,
            module="model.vision_model",
            layers="model.vision_model.encoder.layers",
            projector=("model.connector",),
            adapter="models.vision.idefics3.Idefics3Vision",
            has_one_size=False,
            blocks={},
        ),
    ),
}
_NOT_DERIVED_YET = Family(blocks={}, runs_whole="it has no line in FAMILIES")
_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3")
_DECODERS_UNDER_A_TOWER = {"idefics3": ("llama",), "llava": _LIKE_LLAMA, "internvl": _LIKE_LLAMA}


def balancing_weight(family: Family, text_config: Any) -> float:
    """The load-balancing loss's weight. As in stock transformers, `output_router_logits` switches it on."""
    if not getattr(text_config, "output_router_logits", False) or (family.is_written and not family.experts):
        return 0.0
    if not family.router:
        since = f", since {family.runs_whole}" if family.runs_whole else ""
        raise UserError(
            f"Upslope cannot balance this model's routers{since}. Set model.config.output_router_logits=false."
        )
    if hasattr(text_config, "router_aux_loss_coef"):
        return float(text_config.router_aux_loss_coef)
    if family.router_bias or not hasattr(text_config, "aux_loss_alpha"):
        raise UserError("This model has no load-balancing loss. Set model.config.output_router_logits=false.")
    return float(text_config.aux_loss_alpha / text_config.num_experts_per_tok)  # DeepSeek-V2 counts shares of choices


def family_of(config: Mapping[str, Any]) -> Family:
    """By the table alone. `models.derived` describes the others."""
    model_type = str(config.get("model_type"))
    if config.get("quantization_config"):
        raise UserError("The model's weights are quantised. Set model.path to its unquantised release.")
    family = FAMILIES.get(model_type, _NOT_DERIVED_YET) if _has_known_parts(config) else _NOT_DERIVED_YET
    classifies = any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    return replace(family, head=SCORE) if classifies and "vision_config" not in config else family


def _has_known_parts(config: Mapping[str, Any]) -> bool:
    """Some vision models join any decoder to any tower."""
    model_type, decoder = str(config.get("model_type")), (config.get("text_config") or {}).get("model_type", "llama")
    tower = str((config.get("vision_config") or {}).get("model_type", "clip"))
    return decoder in _DECODERS_UNDER_A_TOWER.get(model_type, (decoder,)) and (model_type != "llava" or "clip" in tower)


def overall(config: Any, key: str) -> Any:
    """A config's value or None, also where some layers have their own."""
    return vars(config)[key] if key in vars(config) else getattr(config, key, None)


def head_size(text_config: Any, key: str) -> int:
    """`key` is qk_head_dim or v_head_dim, which a config has only where the two may differ."""
    stated = overall(text_config, key) or overall(text_config, "head_dim")
    return int(stated or text_config.hidden_size // (overall(text_config, "num_attention_heads") or 1))


def experts_a_token(text_config: Any) -> int:
    keys = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
    count = next((count for key in keys if (count := overall(text_config, key))), 1)
    return int(max(count) if isinstance(count, list) else count)
