"""Gemma 3: a picture is stretched to SigLIP's square, and pooled to a fixed number of tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import Gemma3ImageProcessorPil

from conf.errors import UserError
from data.conversation import Picture
from models.vision.frontend import Places, put_features
from models.vision.squares import SquareVision
from ops.device import upload

_START = "<start_of_image>"


class Gemma3Vision(SquareVision):
    suits_vllm = False

    def __init__(self, config: Any, tokenizer: Any, folder: Path) -> None:
        self.images = Gemma3ImageProcessorPil.from_pretrained(folder, do_pan_and_scan=False)
        self.side, self.count = config.vision_config.image_size, config.mm_tokens_per_image
        self.image_token_id = config.image_token_id
        # The stock processor puts newlines around an image before tokenising, so they merge with their neighbours.
        if hasattr(tokenizer, "eoi_token"):  # the built-in tokenizer has no such marks
            self.template_edits = ((_START, f"\n\n{_START}{tokenizer.image_token}{tokenizer.eoi_token}\n\n"),)
        size: Any = self.images.size
        if (size.height, size.width, self.images.do_resize) != (self.side, self.side, True):
            raise UserError(
                f"The image processor in {folder} must resize to squares of {self.side} pixels for this model. "
                "Set model.tokenizer_path to this model's own files."
            )

    def stock_inputs(self, pictures: Sequence[Picture], ids: Tensor) -> dict[str, Tensor]:
        return super().stock_inputs(pictures, ids) | {"token_type_ids": (ids == self.image_token_id).long()}

    def embed(self, model: Any, text: Tensor, pixels: dict[str, Tensor], places: Places) -> dict[str, Any]:
        states = model.model.vision_tower(upload(pixels["pixel_values"], text.device).to(text.dtype))
        features = model.model.multi_modal_projector(states.last_hidden_state)
        return {"inputs_embeds": put_features(text, places, features.flatten(0, 1))}
