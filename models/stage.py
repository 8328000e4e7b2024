"""The part of a stock model that one pipeline stage runs. Without PP, that is all of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data.batch import Batch
from models.balancing import Balance
from models.families import Family
from models.vision.adapter import VisionAdapter
from ops.fp8 import DelayedScaling
from ops.predictions import Head, Predictions
from parallel.mesh import Mesh
from parallel.pipeline import OtherStageLayer
from parallel.shards import local, local_box

Score = Callable[[Predictions, Batch], Tensor]


def cut_to_stage(model: Any, family: Family, layers: range, first: bool, last: bool) -> str:
    """Remove what other stages own, and return the name of the module whose weight is the output head.

    A tied model keeps its embedding alone, on the last stage too. One weight with one name cannot come apart.
    """
    decoder = model.get_submodule(family.decoder)
    tied = model.lm_head.weight is decoder.embed_tokens.weight
    for index in range(len(decoder.layers)):
        if index not in layers:
            decoder.layers[index] = OtherStageLayer()
    removed = []
    if not first and family.tower:
        removed += family.tower.roots
    if not first and not (last and tied):
        removed.append(family.embedding)
    if tied or not last:
        removed.append("lm_head")
    for name in removed:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, None)
    if not last:
        decoder.norm = nn.Identity()
    return family.embedding if tied else "lm_head"


class Stage(nn.Module):
    """`model` is the stock class, and its weights keep their names."""

    def __init__(
        self,
        model: Any,
        family: Family,
        vision: VisionAdapter | None,
        predictions: type[Predictions],
        head_name: str,
        mesh: Mesh,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.model, self.family, self.vision, self.mesh, self.dtype = model, family, vision, mesh, dtype
        self.predictions, self.head_name = predictions, head_name
        self.width = model.config.get_text_config().hidden_size
        self.batches: Sequence[Batch] = ()
        self.buffer_tokens = 0
        self.fp8: DelayedScaling | None = None
        self.balancing_weight = 0.0  # of one layer's loss
        self.balances: list[Balance] = []
        self.step_tokens: int | None = None
        self.score: Score
        self.before_micro_batch: Callable[[int], None]

    @property
    def is_tied(self) -> bool:
        return self.head_name == self.family.embedding

    @property
    def holds_tied_copy(self) -> bool:
        """Whether this stage's embedding is the last stage's second copy of the first stage's."""
        return self.is_tied and self.mesh.is_last_stage and not self.mesh.is_first_stage

    def own_parameters(self) -> dict[str, nn.Parameter]:
        """This stage's weights. Over all stages, each of the model's weights appears once."""
        parameters = dict(self.model.named_parameters())
        if self.holds_tied_copy:
            del parameters[f"{self.head_name}.weight"]
        return parameters

    def load_step(
        self, batches: Sequence[Batch], score: Score, before_micro_batch: Callable[[int], None], tokens: int | None
    ) -> None:
        """`tokens` are the whole step's, on all ranks, and divide the load-balancing loss. None leaves that out."""
        self.step_tokens, self.balances = tokens, []
        self.batches, self.score, self.before_micro_batch = batches, score, before_micro_batch
        self.buffer_tokens = max(batch.input_ids.numel() for batch in batches)

    def forward(self, received: Tensor | None = None, *, index: Tensor | int) -> Tensor:
        """Run one micro-batch. The last stage returns its score, and the others what the next stage receives."""
        self.before_micro_batch(int(index))
        batch = self.batches[int(index)].to(self.mesh.device)
        decoder = self.model.get_submodule(self.family.decoder)
        tokens = batch.input_ids.numel()
        if self.mesh.is_first_stage:
            inputs: dict[str, Any] = {"inputs_embeds": decoder.embed_tokens(batch.input_ids)}
            if self.vision and batch.pixels:
                inputs = self.vision.embed(self.model, inputs["inputs_embeds"], batch.pixels, batch.image_places)
        else:
            assert received is not None
            inputs = {"inputs_embeds": received[:tokens].view(*batch.input_ids.shape, -1)}
        if self.balancing_weight:
            inputs["output_router_logits"] = False  # the stock recorder would keep them all
        if self.balancing_weight and self.step_tokens:
            self.balances.append(Balance.of(batch, self.balancing_weight / self.step_tokens))
            inputs["balance"] = self.balances[-1]
        # A mask or a cache would switch off transformers' detection of packed samples.
        output = decoder(
            **inputs, position_ids=batch.position_ids, sample_lengths=batch.sample_lengths, use_cache=False
        )
        hidden = output.last_hidden_state.flatten(0, 1)
        if not self.mesh.is_last_stage:
            return F.pad(hidden, (0, 0, 0, self.buffer_tokens - tokens))
        weight = self.model.get_submodule(self.head_name).weight
        head = Head(local(weight), local_box(weight)[0].start, len(weight), self.mesh.tp_group)
        return self.score(self.predictions(hidden.index_select(0, batch.label_places), batch.targets, head), batch)
