"""Qwen's vision models: any resolution, and three-axis rotary positions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import Qwen2VLImageProcessorPil, vision_utils
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from conf.errors import UserError
from conf.schema import DataConfig
from data.conversation import Clip, Picture
from data.grounding import Grounding
from data.images import Decoded
from data.video import decode_clip
from models.vision.frontend import Places, VisionFrontend, put_features
from models.vision.qwen_video import FrameSampler, Qwen3FrameSampler
from ops.device import upload


class QwenVision(VisionFrontend):
    sampler = FrameSampler
    video_token_id: int

    def __init__(self, config: Any, tokenizer: Any, folder: Path) -> None:
        # The full processor needs torchvision, for video alone.
        self.processor: Any = Qwen2VLImageProcessorPil.from_pretrained(folder)
        self.tower = config.vision_config
        self.config, self.tokenizer = config, tokenizer
        self.image_token_id, self.video_token_id = config.image_token_id, config.video_token_id
        self.token_side = self.tower.patch_size * self.tower.spatial_merge_size
        self.frames = self.sampler.read(folder, self.token_side, self.tower.temporal_patch_size)
        processor, tower = self.processor, self.tower
        ours = (processor.patch_size, processor.temporal_patch_size, processor.merge_size, processor.do_resize)
        if ours != (tower.patch_size, tower.temporal_patch_size, tower.spatial_merge_size, True):
            raise UserError(
                f"The image processor in {folder} must resize, and cut the patches that the model's vision_config "
                "names. Set model.tokenizer_path to this model's own files."
            )

    def limit_pixels(self, most: int) -> None:
        if most < self.token_side**2:
            raise UserError(f"data.max_pixels={most} is less than one token's {self.token_side**2:,}. Raise it.")
        size = self.processor.size
        self.processor.size = replace(size, shortest_edge=min(size.shortest_edge, most // 4), longest_edge=most)

    def limit_clips(self, keys: DataConfig) -> None:
        self.frames = self.frames.limited(keys)

    @property
    def grounding(self) -> Grounding:
        return Grounding(
            "<|object_ref_start|>{}<|object_ref_end|>",
            "<|box_start|>({},{}),({},{})<|box_end|>",
            "<|box_start|>({},{})<|box_end|>",
        )

    def image_tokens(self, picture: Picture) -> list[int]:
        return [self.image_token_id] * math.prod(self._grid(picture))

    def clip_tokens(self, clip: Clip) -> list[int]:
        return [self.video_token_id] * math.prod(self._grid(clip))

    def decode_clip(self, clip: Clip) -> Decoded:
        indices, _, height, width = self.frames.sample(clip)
        return decode_clip(clip, self._in_whole_patches(indices), (width, height))

    def positions(self, length: int, pictures: Sequence[tuple[int, Picture]]) -> np.ndarray:
        """Four rows: the plain position, from which stock code finds a sample's ends, then time, height and width."""
        positions, end, following = np.tile(np.arange(length), (4, 1)), 0, 0
        for start, block in (block for placed in pictures for block in self._blocks(*placed)):
            positions[1:, end:start] += following - end
            first, end = following + start - end, start + block.shape[1]
            positions[1:, start:end], following = first + block, first + block.max() + 1
        positions[1:, end:] += following - end
        return positions

    def _blocks(self, start: int, picture: Picture) -> Iterator[tuple[int, np.ndarray]]:
        """Where each run of a picture's features starts, and their positions from there."""
        yield start, np.indices(self._grid(picture)).reshape(3, -1)

    def pixels(self, images: Sequence[Decoded]) -> dict[str, Tensor]:
        blank = [Image.new("RGB", (self.token_side, self.token_side))]
        parts = [self._patches(one) for one in images or [blank * self.tower.temporal_patch_size]]
        patches, grid = (torch.cat(own) if own[1:] else own[0] for own in zip(*parts, strict=True))
        return {"hidden_states": patches} | self._geometry(grid)

    def _patches(self, decoded: Decoded) -> tuple[Tensor, Tensor]:
        """With their grid. An image fills a patch's depth with itself, and a clip with neighbouring frames."""
        if not isinstance(decoded, list):
            inputs = self.processor([decoded], return_tensors="pt")
            return inputs["pixel_values"], inputs["image_grid_thw"]
        side, depth = self.tower.patch_size, self.tower.temporal_patch_size
        grid = len(decoded) // depth, decoded[0].height // side, decoded[0].width // side
        patches = torch.empty(grid[0], grid[1] * grid[2], 3, depth, side * side)
        for index, frame in enumerate(decoded):
            own = self.processor([frame], do_resize=False, return_tensors="pt")["pixel_values"]
            patches[index // depth, :, :, index % depth] = own.view(patches.shape[1:])[:, :, 0]
        return patches.flatten(0, 1).flatten(1), torch.tensor([grid])

    def _geometry(self, grid: Tensor) -> dict[str, Tensor]:
        """What the stock tower would work out on the device."""
        return {
            "position_ids": vision_utils.get_vision_position_ids(grid, self.tower.spatial_merge_size),
            "grid_thw": grid,
            "cu_seqlens": vision_utils.get_vision_cu_seqlens(grid),
        }

    def stock_inputs(self, pictures: Sequence[Picture], ids: Tensor) -> dict[str, Tensor]:
        inputs = {"mm_token_type_ids": (ids == self.image_token_id).int() + 2 * (ids == self.video_token_id).int()}
        for is_clip, names in enumerate(
            [("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")]
        ):
            if own := [self._patches(self.decode(one)) for one in pictures if isinstance(one, Clip) == is_clip]:
                inputs |= zip(names, map(torch.cat, zip(*own, strict=True)), strict=True)
        return inputs

    def embed(self, model: Any, text: Tensor, pixels: dict[str, Tensor], places: Places) -> dict[str, Any]:
        return {"inputs_embeds": put_features(text, places, _run_tower(model, pixels, text).pooler_output)}

    @property
    def _resized(self) -> Callable[[Picture], tuple[int, int]]:
        return partial(_resized, self.token_side, self.processor.size.shortest_edge, self.processor.size.longest_edge)

    def _grid(self, picture: Picture) -> tuple[int, int, int]:
        """In tokens: time, height and width."""
        if isinstance(picture, Clip):
            indices, _, height, width = self.frames.sample(picture)
            times = -(-len(indices) // self.tower.temporal_patch_size)
        else:
            times, (width, height) = 1, self._resized(picture)
        return times, height // self.token_side, width // self.token_side

    def _in_whole_patches(self, indices: list[int]) -> list[int]:
        return indices + indices[-1:] * (-len(indices) % self.tower.temporal_patch_size)


class WindowedVision(QwenVision):
    """Qwen2.5-VL: most layers of its tower attend within windows, and a clip's time positions follow the clock."""

    @property
    def grounding(self) -> Grounding:
        return Grounding(scale=self._resized)

    def stock_inputs(self, pictures: Sequence[Picture], ids: Tensor) -> dict[str, Tensor]:
        seconds = [self._seconds_a_patch(clip) for clip in pictures if isinstance(clip, Clip)]
        return super().stock_inputs(pictures, ids) | ({"second_per_grid_ts": torch.tensor(seconds)} if seconds else {})

    def _blocks(self, start: int, picture: Picture) -> Iterator[tuple[int, np.ndarray]]:
        ((_, block),) = super()._blocks(start, picture)
        if isinstance(picture, Clip):  # in fp32, whose rounding decides the floor
            interval = np.float32(self.tower.tokens_per_second) * np.float32(self._seconds_a_patch(picture))
            block[0] = block[0].astype(np.float32) * interval
        yield start, block

    def _seconds_a_patch(self, clip: Clip) -> float:
        indices, fps, *_ = self.frames.sample(clip)
        return float(self.tower.temporal_patch_size / (len(indices) / clip.frames * fps))

    def _geometry(self, grid: Tensor) -> dict[str, Tensor]:
        tower = self.tower
        order, ends = vision_utils.get_vision_window_index(
            grid,
            spatial_merge_size=tower.spatial_merge_size,
            window_size=tower.window_size,
            patch_size=tower.patch_size,
        )
        return super()._geometry(grid) | {"window_index": order, "cu_window_seqlens": ends}


class Qwen3Vision(QwenVision):
    """Its learnt positions are stretched over each picture. A clip is a stamped picture for each patch of time."""

    sampler = Qwen3FrameSampler

    def __init__(self, config: Any, tokenizer: Any, folder: Path) -> None:
        super().__init__(config, tokenizer, folder)
        self.clip_frame = config.vision_start_token_id, config.vision_end_token_id

    @property
    def grounding(self) -> Grounding:
        return Grounding()

    def clip_tokens(self, clip: Clip) -> list[int]:
        (indices, fps, *_), depth = self.frames.sample(clip), self.tower.temporal_patch_size
        times = [index / fps for index in self._in_whole_patches(indices)]
        stamps = [f"<{(times[n] + times[n + depth - 1]) / 2:.1f} seconds>" for n in range(0, len(times), depth)]
        features = [self.video_token_id] * math.prod(self._grid(clip)[1:])
        framed = [self.config.vision_start_token_id, *features, self.config.vision_end_token_id]
        return [
            token for ids in self.tokenizer(stamps, add_special_tokens=False)["input_ids"] for token in ids + framed
        ]

    def _blocks(self, start: int, picture: Picture) -> Iterator[tuple[int, np.ndarray]]:
        block = np.indices((1, *self._grid(picture)[1:])).reshape(3, -1)
        for offset in np.flatnonzero(self.is_feature(self.tokens(picture)))[:: block.shape[1]]:
            yield start + offset, block

    def _geometry(self, grid: Tensor) -> dict[str, Tensor]:
        side, merge = int(self.tower.num_position_embeddings**0.5), self.tower.spatial_merge_size
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid, side, align_corners=True, spatial_merge_size=merge
        )
        return super()._geometry(grid) | {"interp_indices": indices, "interp_weights": weights}


class DeepStackVision(Qwen3Vision):
    """Qwen3-VL adds features again after its first layers."""

    def embed(self, model: Any, text: Tensor, pixels: dict[str, Tensor], places: Places) -> dict[str, Any]:
        features = _run_tower(model, pixels, text)
        # The stock method indexes by a mask, which makes the host wait to learn the result's size.
        model.model.language_model._deepstack_process = partial(put_features, add=True)
        return {
            "inputs_embeds": put_features(text, places, features.pooler_output),
            "visual_pos_masks": places,
            "deepstack_visual_embeds": features.deepstack_features,
        }


def _resized(side: int, least: int, most: int, picture: Picture) -> tuple[int, int]:
    height, width = smart_resize(picture.height, picture.width, side, least, most)
    return width, height


def _run_tower(model: Any, pixels: dict[str, Tensor], text: Tensor) -> Any:
    read_by_host = ("grid_thw", "cu_seqlens", "cu_window_seqlens")
    moved = {name: upload(t, text.device) for name, t in pixels.items() if name not in read_by_host}
    return model.model.visual(**pixels | moved)
