"""Loads a model's tokenizer, chat template and image processor."""

from pathlib import Path
from typing import Any

from hydra.utils import get_class
from transformers import AutoTokenizer, ProcessorMixin

from conf.errors import UserError
from data.chat import ChatTokenizer
from data.samples import SampleEncoder
from models.building import parse_config
from models.families import family_of
from models.vision.adapter import VisionAdapter

_ADVICE = "Set model.tokenizer_path to a folder or hub id with this model's tokenizer and chat template."


def load_encoder(folder: Path, config: dict[str, Any], max_length: int) -> tuple[SampleEncoder, VisionAdapter | None]:
    parsed, tower = parse_config(config), family_of(config).tower
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if tower:
            # A vision model's template is its processor's, where that has one.
            template = ProcessorMixin.get_processor_dict(folder)[0].get("chat_template")
            tokenizer.chat_template = template or tokenizer.chat_template
        vision = get_class(tower.adapter)(parsed, tokenizer, folder) if tower else None
    except UserError:
        raise
    except Exception as error:  # tokenizers raises the base class itself
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"The tokenizer or image processor in {folder} cannot be loaded ({reason}). {_ADVICE}"
        ) from None
    if not tokenizer.chat_template:
        raise UserError(f"{folder} has no tokenizer with a chat template. {_ADVICE}")
    vocabulary = parsed.get_text_config().vocab_size
    if len(tokenizer) > vocabulary:
        raise UserError(f"The tokenizer has {len(tokenizer):,} tokens, but the model only {vocabulary:,}. {_ADVICE}")
    return SampleEncoder(ChatTokenizer(tokenizer), vision, max_length), vision
