"""InternVL: a picture becomes square tiles and one overview, whose neighbouring patches are merged."""

from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import GotOcr2ImageProcessorPil

from conf.errors import UserError
from data.conversation import Picture
from data.grounding import Grounding
from models.vision.frontend import Places, put_features
from models.vision.squares import SquareVision
from ops.device import upload


class InternVLVision(SquareVision):
    suits_vllm = False

    def __init__(self, config: Any, tokenizer: Any, folder: Path) -> None:
        self.images = GotOcr2ImageProcessorPil.from_pretrained(folder, crop_to_patches=True)
        self.side, self.image_token_id = config.vision_config.image_size[0], config.image_token_id
        self.patches_a_side = self.side // config.vision_config.patch_size[0]
        self.count = int(self.patches_a_side * config.downsample_ratio) ** 2
        self.start, self.end = tokenizer.start_image_token_id, tokenizer.end_image_token_id
        size: Any = self.images.size
        if (size.height, size.width) != (self.side, self.side):
            raise UserError(
                f"The image processor in {folder} must cut tiles of {self.side} pixels for this model. "
                "Set model.tokenizer_path to this model's own files."
            )
        if (config.vision_feature_layer, config.vision_feature_select_strategy) != (-1, "default"):
            raise UserError("InternVL is supported with the features of its tower's last layer. Check model.config.")

    def limit_pixels(self, most: int) -> None:
        """The overview comes on top."""
        if most < self.side**2:
            raise UserError(f"data.max_pixels={most} is less than one tile's {self.side**2:,}. Raise it.")
        self.images.max_patches = min(self.images.max_patches, most // self.side**2)
        self.images.min_patches = min(self.images.min_patches, self.images.max_patches)

    @property
    def grounding(self) -> Grounding:
        return Grounding("<ref>{}</ref>", "<box>[[{}, {}, {}, {}]]</box>", "<box>[[{}, {}]]</box>")

    def image_tokens(self, picture: Picture) -> list[int]:
        tiles = self.images.get_number_of_image_patches(picture.height, picture.width)
        return [self.start, *[self.image_token_id] * (tiles * self.count), self.end]

    def embed(self, model: Any, text: Tensor, pixels: dict[str, Tensor], places: Places) -> dict[str, Any]:
        states = model.model.vision_tower(upload(pixels["pixel_values"], text.device))
        patches = states.last_hidden_state[:, 1:].unflatten(1, (self.patches_a_side, -1)).contiguous()
        merged = model.model.pixel_shuffle(patches, scale_factor=model.config.downsample_ratio)
        return {"inputs_embeds": put_features(text, places, model.model.multi_modal_projector(merged).flatten(0, 2))}
