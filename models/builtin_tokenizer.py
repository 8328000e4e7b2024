"""A small byte-level tokenizer in Qwen's style, for the demo and for rehearsals that lack the real one."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from data import demo

_CONTROL_TOKENS = {
    "pad": "<|endoftext|>",
    "start": "<|im_start|>",
    "eos": "<|im_end|>",
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}
_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_MAX_TOKENS = 384
_MAX_IMAGE_TOKENS = 64


def write_builtin_tokenizer(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Write the tokenizer's and the processor's files, and return the config overrides that go with them."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_MAX_TOKENS,
        special_tokens=list(_CONTROL_TOKENS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = ["system", "user", "assistant", demo.QUESTION, *(demo.example(number)[1] for number in range(100))]
    tokenizer.train_from_iterator(words, trainer)
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    ids = {f"{name}_token_id": tokenizer.token_to_id(token) for name, token in _CONTROL_TOKENS.items()}
    stop_ids = {key: ids[key] for key in ("eos_token_id", "pad_token_id")}
    files: dict[str, dict[str, Any]] = {
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast"}
        | {f"{name}_token": _CONTROL_TOKENS[name] for name in ("eos", "pad")},
        "generation_config": stop_ids,
    }
    if config.get("model_type") == "llava":
        side = config["vision_config"].get("image_size", 224)
        files["preprocessor_config"] = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
    elif "vision_config" in config:
        files |= _processor_files(config["vision_config"])
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2))
    if "vision_config" not in config:
        return stop_ids | {"bos_token_id": None}
    if config.get("model_type") == "llava":
        return {"image_token_index": ids["image_token_id"]}
    return {key: value for key, value in ids.items() if key.startswith(("vision", "image", "video"))}


def _processor_files(tower: dict[str, Any]) -> dict[str, dict[str, Any]]:
    token_pixels = (tower["patch_size"] * tower["spatial_merge_size"]) ** 2
    shared = {
        "processor_class": "Qwen3VLProcessor",
        "patch_size": tower["patch_size"],
        "temporal_patch_size": tower["temporal_patch_size"],
        "merge_size": tower["spatial_merge_size"],
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "size": {"shortest_edge": token_pixels, "longest_edge": _MAX_IMAGE_TOKENS * token_pixels},
    }
    return {
        "preprocessor_config": shared | {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config": shared | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
