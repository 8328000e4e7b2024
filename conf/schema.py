"""The type of every config key. The defaults stand in the YAML files."""

import codecs
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from hydra.utils import instantiate
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Location = Annotated[Path, Field(strict=False), AfterValidator(lambda path: _located(path))]
EnvironmentValue = Annotated[
    str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)
]
_RESUME_KEYWORDS = ("auto", "never")

DeviceType = Literal["cpu", "cuda", "npu"]
Part = Literal["vision", "projector", "language"]
Precision = Literal["fp32", "bf16"]
Recompute = Literal["none", "vision", "selective", "full"]
DataFormat = Literal[
    "auto", "text", "alpaca", "sharegpt", "llava", "sharegpt4v", "openai", "moss", "prompt",
    "GeneralPretrainHandler", "GeneralInstructionHandler", "MOSSInstructionHandler",
    "AlpacaStyleInstructionHandler", "SharegptStyleInstructionHandler",
]  # fmt: skip
Column = Literal[
    "text", "instruction", "input", "output", "system", "history", "messages", "conversations", "chat", "tools",
    "image", "images", "prompt", "answer", "chosen", "rejected", "chosen_messages", "rejected_messages",
    "role", "content",
]  # fmt: skip
TemplateName = Literal["qwen", "qwen3", "llama3", "glm4", "llama2", "vicuna_v1", "baichuan2", "plain"]
_DATASET_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|gz|parquet|arrow|feather|[ct]sv|txt|bin|idx)$", re.IGNORECASE)


def _located(path: Path) -> Path:
    """A path that was written on Windows has backslashes."""
    return (path if path.exists() else Path(str(path).replace("\\", "/"))).expanduser().absolute()


def _path_or_hub_id(value: object) -> Path | str:
    if not isinstance(value, str | Path):
        raise PydanticCustomError("path", "it must be a path, or a list of paths")
    path = Path(value)
    is_id = _DATASET_ID.fullmatch(str(value)) and not _FILE_ENDING.search(path.name) and not path.parent.is_dir()
    return str(value) if is_id else _located(path)


def _paths(value: object) -> object:
    return [_path_or_hub_id(item) for item in value] if isinstance(value, list) and value else _path_or_hub_id(value)


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, UnicodeError):
        raise PydanticCustomError("encoding", "Python knows no such encoding. Try gbk, big5 or cp1252") from None
    return codecs.lookup(name).name


def _name_or_file(value: str) -> str:
    return value if value in get_args(TemplateName) else str(_located(Path(value)))


def _pattern(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else str(value) if isinstance(value, int | float) else value


def _has_placeholder(value: str) -> str:
    if "{name}" not in value and "{path}" not in value:
        raise PydanticCustomError("path", "it must hold {name} or {path}")
    return value


DataPaths = Annotated[Any, PlainValidator(_paths)]  # a Path, a hub id, or a list of those


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _switch_to_recompute(value: object) -> object:
    return ("full" if value else "none") if isinstance(value, bool) else value


def _absolute_unless_keyword(value: str) -> str:
    return value if value in _RESUME_KEYWORDS else str(Path(value).expanduser().resolve())


def _quoted(value: object) -> object:
    if isinstance(value, int):
        raise PydanticCustomError("quotes", "in a YAML file it needs quotes, because YAML reads 1:00:00 as 3600")
    return value


def _one_line(value: str) -> str:
    if not value.isprintable():
        raise PydanticCustomError("line", "it must be one line, since it goes into the job script")
    return value


SbatchText = Annotated[EnvironmentValue, AfterValidator(_one_line)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Component(Section):
    """Something built from a `_target_`. Its other keys are that target's arguments."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        return self.model_dump(exclude={"target"}, exclude_unset=True)

    def bind(self) -> Any:
        """The target with its configured arguments filled in, ready to be called."""
        return instantiate({"_target_": self.target, **self.arguments}, _partial_=True, _convert_="all")


class Model(Section):
    target: str = Field(alias="_target_")
    name: str | None
    path: str | None
    vision_path: str | None
    hub: Literal["huggingface", "modelscope"]
    revision: str | None
    tokenizer_path: str | None
    pretrained: bool
    freeze: Annotated[list[Part], BeforeValidator(_as_list)]
    config: dict[str, Any]
    architecture: dict[str, Any] | None


class Hardware(Section):
    device: Literal["auto", DeviceType]
    devices: Count | None
    node_devices: Count | None
    memory_gib: Positive | None
    reserve_gib: NonNegative | None
    peak_tflops: Positive | None
    link_gb_s: Positive
    network_gb_s: Positive
    env: dict[str, EnvironmentValue]
    self_check: Literal["auto", True, False]


class Operators(Section):
    preset: str
    attn_implementation: str
    moe_implementation: str
    cross_entropy_loss_implementation: str
    rms_norm_implementation: str
    rotary_pos_emb_implementation: str
    swiglu_mlp_implementation: str
    load_balancing_loss_implementation: str
    rms_norm_gated_implementation: str
    causal_conv1d_implementation: str
    chunk_gated_delta_rule_implementation: str

    @property
    def choices(self) -> dict[str, str]:
        return self.model_dump(exclude={"preset"})


class Fp8(Section):
    format: Literal["hybrid", "e4m3"]
    margin: Annotated[int, Field(ge=0, le=16)]
    interval: Count
    amax_history_len: Annotated[int, Field(ge=1, le=2**16)]
    amax_compute_algo: Literal["max", "most_recent"]


class Parallel(Section):
    search: bool
    tp: Count
    pp: Count
    cp: Count
    ep: Count
    dp: Count | None
    data_parallel: Literal["fsdp2", "ddp", "hsdp"]
    shard_size: Count | None
    reshard_after_forward: Literal["auto", True, False]
    offload_optimizer: bool
    sequence_parallel: bool
    shard_tower: bool
    virtual_stages: Count
    stage_layers: list[Count] | None


class Reading(Section):
    """The keys that each source of a mixture may have for itself."""

    path: DataPaths | None
    subset: str | None
    split: str | None
    revision: str | None
    streaming: bool
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None
    quoted_cells: bool
    split_text_by: Literal["line", "paragraph", "file"]
    format: DataFormat
    columns: dict[Column, str | None]
    filter: dict[str, Annotated[str, BeforeValidator(_pattern)]]
    split_turns: bool
    image_root: Location | None
    image_path: Annotated[str, AfterValidator(_has_placeholder)] | None

    @property
    def paths(self) -> list[Path | str]:
        return self.path if isinstance(self.path, list) else [self.path] if self.path else []

    @property
    def has_fixed_prompt(self) -> bool:
        return self.format in ("GeneralInstructionHandler", "MOSSInstructionHandler")


class Ingredient(Reading):
    path: DataPaths
    weight: Positive


class Data(Reading):
    mixture: list[Ingredient]
    validation_path: DataPaths | None
    validation_split: str | None
    validation_share: Annotated[float, Field(gt=0, lt=1)] | None
    template: Annotated[str, AfterValidator(_name_or_file)] | None
    enable_thinking: bool | None
    max_pixels: Count | None
    max_length: Annotated[int, Field(ge=2)]
    long_rows: Literal["cut", "drop"]
    bad_rows: Literal["stop", "skip"]
    shuffle: bool
    packing: bool
    workers: Annotated[int, Field(ge=0, le=128)]
    cache_dir: Location

    @model_validator(mode="before")
    @classmethod
    def _hand_down(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(values.get("mixture"), list):
            return values
        shared = {key: values[key] for key in Reading.model_fields if key in values and key != "path"}
        return values | {"mixture": [shared | own if isinstance(own, dict) else own for own in values["mixture"]]}

    @property
    def sources(self) -> list[Reading]:
        return [*self.mixture] or [self]

    @property
    def validation(self) -> Reading | None:
        if self.validation_path is None and self.validation_split is None:
            return None
        return self.model_copy(update={"path": self.validation_path or self.path, "split": self.validation_split})


class Train(Section):
    max_steps: Count | None
    epochs: Count | None
    global_batch_size: Count
    global_batch_tokens: Count | None
    micro_batch_size: Count
    precision: Literal["auto", Precision]
    recompute: Annotated[Literal["auto", Recompute], BeforeValidator(_switch_to_recompute)]
    recompute_every: Count
    router_bias_rate: NonNegative
    max_grad_norm: Positive | None
    deterministic: bool
    log_steps: Count
    validate_steps: Count
    validation_batches: Count | None


class _NeedsValues(Component):
    @field_validator("*")
    @classmethod
    def _refuse_null(cls, value: Any) -> Any:
        """A typed key may be absent, since not every target takes it. No built-in target takes null."""
        if value is None:
            raise PydanticCustomError("null", "it needs a value")
        return value


class Optimizer(_NeedsValues):
    lr: NonNegative
    betas: Annotated[list[Beta], Field(min_length=2, max_length=2)] | None = None
    eps: Positive | None = None
    weight_decay: NonNegative | None = None


class Scheduler(_NeedsValues):
    warmup_ratio: Share | None = None
    decay_ratio: Share | None = None
    min_lr: NonNegative | None = None


class Checkpoint(Section):
    output_dir: Location | None
    save_steps: Count | None
    save_epochs: Count | None
    save_hf_weights: bool
    keep_max: Count | None
    resume: Annotated[str, AfterValidator(_absolute_unless_keyword)]
    load_optimizer: bool
    load_rng: bool

    @property
    def start_path(self) -> Path | None:
        return None if self.resume in _RESUME_KEYWORDS else Path(self.resume)


class Cluster(Component):
    nodes: Count | None = None
    partition: SbatchText | None = None
    account: SbatchText | None = None
    time_limit: Annotated[str, Field(pattern=r"^(\d+-)?\d+(:\d+){0,2}$"), BeforeValidator(_quoted)] | None = None
    save_seconds: Annotated[int, Field(ge=1, le=65535)] | None = None
    gres: SbatchText | None = None
    cpus_per_task: Count | None = None
    setup: Annotated[list[str], BeforeValidator(_as_list)] = []
    options: dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], bool | SbatchText] = {}
    wait: bool = False


class Settings(Section):
    model: Model
    hardware: Hardware
    ops_implementation: Operators
    fp8: Fp8 | None
    parallel: Parallel
    checkpoint: Checkpoint | None
    cluster: Cluster
    task: Component
    data: Data
    train: Train
    optimizer: Optimizer
    scheduler: Scheduler
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    output_dir: Location
    stages: Annotated[list[Literal["prepare", "train", "export"]], BeforeValidator(_as_list)]
    dry_run: bool
    rehearse: bool
    _typed_keys: frozenset[str] = frozenset()

    @property
    def exports(self) -> bool:
        if self.checkpoint and (self.was_typed("checkpoint.save_hf_weights") or not self.checkpoint.save_hf_weights):
            return self.checkpoint.save_hf_weights
        return "export" in self.stages

    @property
    def checkpoint_dir(self) -> Path:
        return (self.checkpoint and self.checkpoint.output_dir) or self.output_dir / "checkpoints"

    def was_typed(self, key: str) -> bool:
        """Whether the command line names a key, even with the value that it would have had anyway."""
        return key in self._typed_keys

    def changed(self, **sections: Any) -> "Settings":
        """A copy with some values replaced, as in `changed(train={"max_steps": 3}, seed=1)`."""
        update = {
            name: getattr(self, name).model_copy(update=value) if isinstance(value, dict) else value
            for name, value in sections.items()
        }
        return self.model_copy(update=update)
