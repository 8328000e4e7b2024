"""LLaVA and NeVA: a picture is cropped to CLIP's square, and each patch is a token."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import CLIPImageProcessorPil

from conf.errors import UserError
from data.grounding import Grounding
from models.vision.frontend import Places, put_features
from models.vision.squares import SquareVision
from ops.device import upload
from parallel.tensor import showing


class LlavaVision(SquareVision):
    def __init__(self, config: Any, tokenizer: Any, folder: Path) -> None:
        self.images = CLIPImageProcessorPil.from_pretrained(folder)
        self.side, self.image_token_id = config.vision_config.image_size, config.image_token_id
        self.count = (self.side // config.vision_config.patch_size) ** 2
        self.count += config.vision_feature_select_strategy == "full"  # the class token
        crop: Any = self.images.crop_size
        if not self.images.do_center_crop or (crop.height, crop.width) != (self.side, self.side):
            raise UserError(
                f"The image processor in {folder} must crop squares of {self.side} pixels for this model. "
                "Set model.tokenizer_path to this model's own files."
            )

    @property
    def grounding(self) -> Grounding:
        return Grounding(scale=None)

    def embed(self, model: Any, text: Tensor, pixels: dict[str, Tensor], places: Places) -> dict[str, Any]:
        tower, layers = model.model.vision_tower, model.config.vision_feature_layer
        # FSDP2 gathers a module's weights for the backward pass when a gradient reaches what that module returned.
        with showing(tower, forward=partial(_inner_states, tower, layers if isinstance(layers, list) else [layers])):
            chosen = tower(upload(pixels["pixel_values"], text.device))
        features = model.model.multi_modal_projector(chosen[:, -self.count :])
        return {"inputs_embeds": put_features(text, places, features.flatten(0, 1))}


def _inner_states(tower: Any, layers: list[int], pixels: Tensor) -> Tensor:
    """transformers would record them by the tower's class, which FSDP2 has replaced."""
    states: list[Tensor] = []
    with ExitStack() as hooks:
        for module in (tower.pre_layrnorm, *tower.encoder.layers):
            hooks.enter_context(module.register_forward_hook(lambda _, __, output: states.append(output)))
        type(tower).forward(tower, pixels)
    return torch.cat([states[layer] for layer in layers], -1)
