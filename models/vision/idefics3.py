"""Idefics3 and SmolVLM: a picture becomes square tiles and one overview, each a fixed number of tokens."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Idefics3ImageProcessorPil, Idefics3Processor

from conf.errors import UserError
from data.conversation import Picture
from data.images import Decoded
from models.vision.frontend import Places, VisionFrontend, put_features
from ops.device import upload


class Idefics3Vision(VisionFrontend):
    def __init__(self, config: Any, tokenizer: Any, folder: Path) -> None:
        # Always Pillow, so that pixels do not depend on whether torchvision is installed.
        self.images: Any = Idefics3ImageProcessorPil.from_pretrained(folder)
        self.side = config.vision_config.image_size
        self.image_token_id = config.image_token_id
        tile_tokens = (self.side // config.vision_config.patch_size) ** 2 // config.scale_factor**2
        self.processor: Any = Idefics3Processor(self.images, tokenizer, image_seq_len=tile_tokens)
        if self.images.max_image_size["longest_edge"] != self.side or not self.images.do_resize:
            raise UserError(
                f"The image processor in {folder} must resize, and cut tiles of {self.side} pixels for this model. "
                "Set model.tokenizer_path to this model's own files."
            )

    def limit_pixels(self, most: int) -> None:
        """The processor stretches every picture's longer side to whole tiles."""
        if most < self.side**2:
            raise UserError(f"data.max_pixels={most} is less than one tile's {self.side**2:,}. Raise it.")
        longest = min(math.isqrt(most) // self.side * self.side, self.images.size.longest_edge)
        self.images.size = replace(self.images.size, longest_edge=longest)

    def image_tokens(self, picture: Picture) -> list[int]:
        _, rows, columns = self.images.get_number_of_image_patches(picture.height, picture.width)
        text = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        return list(self.processor.tokenizer.encode(text, add_special_tokens=False))

    def pixels(self, images: Sequence[Decoded]) -> dict[str, Tensor]:
        if not images:
            return {"tiles": torch.zeros(1, 3, self.side, self.side)}
        return {"tiles": self.images([list(images)], return_tensors="pt")["pixel_values"][0]}

    def stock_inputs(self, pictures: Sequence[Picture], ids: Tensor) -> dict[str, Tensor]:
        return dict(self.images([list(map(self.decode, pictures))], return_tensors="pt"))

    def embed(self, model: Any, text: Tensor, pixels: dict[str, Tensor], places: Places) -> dict[str, Any]:
        tiles = upload(pixels["tiles"], text.device).to(text.dtype)
        features = model.model.connector(model.model.vision_model(tiles).last_hidden_state)
        return {"inputs_embeds": put_features(text, places, features.flatten(0, 1))}
