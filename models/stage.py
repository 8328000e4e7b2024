"""The part of a stock model that one pipeline stage runs. Without PP, that is all of it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data.batch import Batch
from data.prefixes import Prefixes, share_prefixes
from models.balancing import Balance
from models.building import stored_tensors
from models.families import Family
from models.logits import LogitForm, bias_of
from models.vision.frontend import Places, VisionFrontend
from ops.collectives import join_tokens
from ops.decoding import Cache
from ops.device import upload
from ops.fp8 import DelayedScaling
from ops.linear import local
from ops.predictions import FromLogits, Head, Joined, Predictions
from ops.vocabulary import adapted_head
from parallel.mesh import Mesh
from parallel.pipeline import OtherStageLayer
from parallel.tensor import showing

Score = Callable[[Predictions, Batch], Tensor]


class Share(NamedTuple):
    batch: Batch  # with this CP rank's tokens and labels, and all the samples' lengths
    tokens: range  # among the micro-batch's
    first_label: int
    places: Places  # of image features, among the tokens that this rank holds between the layers
    shape: tuple[int, ...]  # of those tokens
    prefixes: Prefixes | None  # with these, all of the above is of the distinct tokens


def cut_to_stage(model: Any, family: Family, chunks: list[range], first: bool, last: bool) -> str:
    """Remove what other ranks own, and return the name of the module whose weight is the output head.

    A tied model keeps its embedding alone, on the last stage too. One weight with one name cannot come apart.
    """
    decoder, layers = model.get_submodule(family.decoder), model.get_submodule(family.layer_list)
    tied = model.get_submodule(family.head).weight is model.get_submodule(family.embedding).weight
    for index, layer in enumerate(layers):
        if not any(index in chunk for chunk in chunks):
            layers[index] = OtherStageLayer(layer, family.layers_return_tuples)
    for name in (*(() if first else family.before), *(() if last else family.after)):
        setattr(decoder, name, _NoPositions() if isinstance(getattr(decoder, name), nn.Embedding) else nn.Identity())
    removed = list[str]()
    if not first:
        removed += family.tower.roots if family.tower else family.idle
    if not first and not (last and tied):
        removed.append(family.embedding)
    if tied or not last:
        removed.append(family.head)
    for name in removed:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, None)
    return family.embedding if tied else family.head


class _NoPositions(nn.Module):
    """In the place of learnt ones on a later stage, where the first layer's input is replaced anyway."""

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        like = next(given for given in (*inputs, *named.values()) if isinstance(given, Tensor))
        return like.new_zeros(())


class Stage(nn.Module):
    """`model` is the stock class, and its weights keep their names. `chunks` are the layers of each virtual stage."""

    def __init__(self, model: Any, family: Family, chunks: list[range], mesh: Mesh, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.family, self.chunks, self.mesh, self.dtype = model, family, chunks, mesh, dtype
        self.width = model.config.get_text_config().hidden_size
        self.head_name = ""
        self.first_id = self.vocabulary = 0  # of this rank's rows of the head, and of all
        self.logit_form = LogitForm()
        self.vision: VisionFrontend | None = None
        self.predictions: type[Predictions] = FromLogits
        self.fp8: DelayedScaling | None = None
        self.balancing_weight = 0.0  # of one layer's loss
        self.router_bias_rate = 0.0
        self.least_repeated: float | None = None  # None: it shares no prefix
        self.has_adapter = False
        self.replaced: Sequence[str] = ()  # frozen weights that came with the adapter
        self.cache: Cache | None = None  # while it generates
        # Of the step at hand.
        self.batches: Sequence[Batch] = ()
        self.buffer_tokens = 0
        self.balances: dict[int, Balance] = {}
        self.step_tokens: int | None = None
        self.score: Score
        self.before_micro_batch: Callable[..., None]

    @property
    def is_tied(self) -> bool:
        return self.head_name == self.family.embedding

    def own_weights(self) -> dict[str, Tensor]:
        """This rank's parameters and stored buffers. Over all stages, each of the model's appears once."""
        weights = stored_tensors(self.model)
        if self.is_tied and self.mesh.is_last_stage and not self.mesh.is_first_stage:
            # A second copy of the first stage's.
            return {name: weight for name, weight in weights.items() if not name.startswith(f"{self.head_name}.")}
        return weights

    def changing_weights(self) -> dict[str, Tensor]:
        """Those that a checkpoint holds."""
        return {
            name: weight
            for name, weight in self.own_weights().items()
            if weight.requires_grad or not self.has_adapter or name in self.replaced
        }

    def own_parameters(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.own_weights().items() if isinstance(weight, nn.Parameter)}

    def release(self) -> None:
        """Give the weights' memory back for the next model, whoever still refers to this one."""
        for parameter in self.parameters():
            local(parameter.detach()).untyped_storage().resize_(0)

    def load_step(
        self,
        batches: Sequence[Batch],
        score: Score,
        before_micro_batch: Callable[..., None] = lambda *_: None,
        tokens: int | None = None,
    ) -> None:
        """`tokens` are the whole step's, on all ranks, and divide the load-balancing loss. None leaves that out."""
        self.step_tokens, self.balances = tokens, {} if tokens else self.balances
        self.batches, self.score, self.before_micro_batch = batches, score, before_micro_batch
        self.buffer_tokens = -(-max(batch.input_ids.numel() for batch in batches) // self.mesh.layout.sequence_shards)

    def units_of(self, chunk: int) -> list[nn.Module]:
        """A virtual stage's modules that FSDP2 reduces one by one, with work left to hide that behind."""
        layers, tower = self.model.get_submodule(self.family.layer_list), self.family.tower
        names = tower.roots if tower and self.mesh.is_first_stage and not chunk else []
        names += [self.family.head] * (self.mesh.is_last_stage and chunk == len(self.chunks) - 1 and not self.is_tied)
        return [*map(self.model.get_submodule, names), *(layers[index] for index in self.chunks[chunk])]

    def new_buffer(self, device: torch.device) -> Tensor:
        """For what one stage sends to the next."""
        return torch.empty(self.buffer_tokens, self.width, dtype=self.dtype, device=device)

    def forward(self, received: Tensor | None = None, *, index: Tensor | int, chunk: int = 0) -> Tensor:
        """Run one micro-batch. The last stage returns its score, and the others what the next stage receives."""
        index, mesh = int(index), self.mesh
        self.before_micro_batch(index, *[chunk] * bool(chunk))
        share = take_share(self.batches[index], mesh, None if self.cache else self.least_repeated)
        decoder = self.model.get_submodule(self.family.decoder)
        batch, is_last = share.batch, mesh.is_last_stage and chunk == len(self.chunks) - 1
        if mesh.is_first_stage and not chunk:
            inputs: dict[str, Any] = {"inputs_embeds": getattr(decoder, self.family.embed)(batch.input_ids)}
            if self.vision and batch.pixels:
                inputs = self.vision.embed(self.model, inputs["inputs_embeds"], batch.pixels, share.places)
        else:
            assert received is not None
            inputs = {"inputs_embeds": received[: share.shape[0] * share.shape[1]].view(*share.shape, -1)}
        if self.family.tower and self.family.tower.sees_whole_images and len(self.batches[index].image_places):
            inputs["image_numbers"] = _number_images(self.batches[index], batch, mesh.device)
        if share.prefixes:
            inputs["prefixes"] = share.prefixes
        if self.cache:
            inputs["decoding"], self.cache.turns = self.cache, {}
        if self.family.experts:
            inputs["output_router_logits"] = False  # the stock recorder would keep them all
        if self.step_tokens and (self.balancing_weight or self.router_bias_rate):
            # Every TP rank computes the loss. Within a block that TP splits, their gradients are summed.
            weight = self.balancing_weight / self.step_tokens / (mesh.layout.tp if self.family.splits_experts else 1)
            balance = self.balances.get(index) or Balance.of(batch.sample_spans, share.tokens, weight, mesh.cp_group)
            inputs["balance"] = self.balances[index] = balance
        # A mask or a cache would switch off transformers' detection of packed samples.
        with self._only(decoder, chunk, inputs["inputs_embeds"]) as sent:
            output = decoder(
                **inputs,
                position_ids=batch.position_ids,
                sample_lengths=batch.sample_lengths,
                mesh=mesh,
                use_cache=False,
            )
        if is_last:
            return self._score(output.last_hidden_state, share, self.batches[index])
        hidden = sent[0].flatten(0, 1)
        return F.pad(hidden, (0, 0, 0, self.buffer_tokens - len(hidden)))

    @contextmanager
    def _only(self, decoder: Any, chunk: int, received: Tensor) -> Iterator[list[Tensor]]:
        """A decoder may do more before and after its layers, so what travels is taken right at the chunk's two ends."""
        family, own, layers, sent = self.family, self.chunks[chunk], getattr(decoder, self.family.layers), []

        def send(hidden: Tensor) -> Tensor:
            sent.append(hidden)
            return hidden

        with ExitStack() as shown:
            if len(self.chunks) > 1:
                layers = [
                    layer if n in own else OtherStageLayer(layer, family.layers_return_tuples)
                    for n, layer in enumerate(layers)
                ]
                skipped = dict.fromkeys(family.after if own.stop < len(layers) else (), nn.Identity())
                shown.enter_context(showing(decoder, **{family.layers: layers}, **skipped))
            if own.start:
                shown.enter_context(showing(layers[own.start - 1], relay=lambda _: received))
            if own.stop < len(layers):
                shown.enter_context(showing(layers[own.stop], relay=send))
            yield sent

    def _score(self, hidden: Tensor, share: Share, whole: Batch) -> Tensor:
        module = self.model.get_submodule(self.head_name)
        if self.is_tied:
            return self._predict(module, share, whole, hidden)
        with showing(module, forward=partial(self._predict, module, share, whole)):
            return module(hidden)  # so that FSDP2 gathers the head for the loss, and reduces it right afterwards

    def _predict(self, module: Any, share: Share, whole: Batch, hidden: Tensor) -> Tensor:
        mesh, batch = self.mesh, share.batch
        hidden = join_tokens(hidden, mesh.tp_group) if mesh.tp_group and mesh.layout.sequence_parallel else hidden
        stored = local(module.weight)
        weight = getattr(module, "effective", lambda weight: weight)(stored)
        hidden = hidden.flatten(0, 1).index_select(0, batch.label_places)
        weight, changed = adapted_head(module, weight, self.first_id, hidden)
        group, form = None if self.family.classifies else mesh.tp_group, self.logit_form
        hidden, head = form.fitted(
            hidden, Head(weight, self.first_id, self.vocabulary, group, changed), bias_of(module)
        )
        if head.weight is stored and hidden.requires_grad:
            head = replace(head, summed=vars(module).get("gradient_sum"))
        predictions = self.predictions(hidden, batch.targets, head)
        if mesh.layout.sequence_shards > 1 or share.prefixes:
            batch = whole.to(mesh.device)  # a task sees the whole micro-batch under any layout
        if mesh.cp_group:
            predictions = Joined(predictions.hidden, batch.targets, head, predictions, share.first_label, mesh.cp_group)
        return self.score(predictions, batch)


class WholeModel(Stage):
    """A family with no description runs by its own code, head and all: some scale or cap their logits."""

    def forward(self, received: Tensor | None = None, *, index: Tensor | int, chunk: int = 0) -> Tensor:
        self.before_micro_batch(int(index))
        batch = self.batches[int(index)].to(self.mesh.device)
        if self.cache:
            logits = self._continue(batch, self.cache)
        else:
            logits = run_whole(self.model, batch.input_ids, batch.position_ids, batch.label_places)
        return self.score(FromLogits(logits, batch.targets, Head(logits, 0, logits.shape[1], None)), batch)

    def _continue(self, batch: Batch, cache: Cache) -> Tensor:
        """By the stock cache, which takes all prompts in one pass, padded on the left."""
        ids, takes = batch.input_ids.T, inspect.signature(self.model.forward).parameters
        if cache.filling:
            prompts = zip(batch.input_ids[0].split(batch.sample_lengths), cache.filling, strict=True)
            rows = [prompt for prompt, own in prompts for _ in range(own.start, own.stop)]
            ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
        places = torch.arange(cache.longest + (not cache.filling), device=ids.device)
        positions = places - cache.longest + cache.places[:, None]
        options = {"position_ids": positions[:, -ids.shape[1] :].clamp(min=0), "logits_to_keep": 1}
        options = {name: value for name, value in options.items() if name in takes}
        name = next((name for name in ("cache", "past_key_values", "cache_params") if name in takes), "cache")
        output = self.model(
            input_ids=ids, attention_mask=(positions >= 0).long(), use_cache=True, **options, **{name: cache.stock}
        )
        cache.stock = output[name]
        return output.logits[[own.start for own in cache.filling] if cache.filling else slice(None), -1]


def run_whole(model: Any, ids: Tensor, positions: Tensor, places: Tensor) -> Tensor:
    """The logits at `places` among the flattened tokens."""
    takes = inspect.signature(model.forward).parameters
    options = {"use_cache": False} | ({"position_ids": positions} if "position_ids" in takes else {})
    if "logits_to_keep" in takes and len(ids) == 1 and len(places):
        return model(input_ids=ids, logits_to_keep=places, **options).logits[0]
    return model(input_ids=ids, **options).logits.flatten(0, 1).index_select(0, places)


def take_share(batch: Batch, mesh: Mesh, least_repeated: float | None) -> Share:
    batch, prefixes = share_prefixes(batch, least_repeated, mesh.device) if least_repeated else (batch, None)
    layout, count = mesh.layout, batch.input_ids.numel()
    if layout.sequence_shards == 1:
        own = batch.to(mesh.device)
        places = Places(own.image_places, slice(None) if own.feature_rows is None else own.feature_rows)
        return Share(own, range(count), 0, places, tuple(batch.input_ids.shape), prefixes)
    # The rows become one, with a last sample that makes it divide evenly. No label looks at that.
    padding = -count % layout.sequence_shards
    size, part = (count + padding) // layout.cp, (count + padding) // layout.sequence_shards
    start = mesh.cp_rank * size
    held = start + layout.sequence_parallel * mesh.tp_rank * part

    def cut(rows: Tensor) -> Tensor:
        return F.pad(rows.flatten(-2), (0, padding))[..., None, start : start + size]

    labels, features = _within(batch.label_places, start, size), _within(batch.image_places, held, part)
    moved = batch.to(mesh.device)
    own = moved._replace(
        input_ids=cut(moved.input_ids),
        position_ids=cut(moved.position_ids),
        sample_lengths=batch.sample_lengths * len(batch.input_ids) + [padding] * bool(padding),
        label_places=moved.label_places[labels] - start,
        targets=moved.targets[labels],
        image_places=moved.image_places[features] - held,
    )
    rows = features if moved.feature_rows is None else moved.feature_rows[features]
    places = Places(own.image_places, rows, mesh.tp_group if layout.sequence_parallel else None)
    return Share(
        own, range(start, start + size), labels.start, places, (1, part), prefixes and prefixes.padded(padding)
    )


def _number_images(whole: Batch, own: Batch, device: torch.device) -> Tensor:
    """Each token's image, from one on, in the rows that attention sees."""
    numbers, places = torch.zeros(len(own.input_ids), sum(own.sample_lengths), dtype=torch.int32), whole.image_places
    numbers.view(-1)[places] = (places.diff(prepend=places[:1] - 2) > 1).cumsum(0, dtype=torch.int32)
    return upload(numbers, device)


def _within(places: Tensor, start: int, size: int) -> slice:
    return slice(*torch.searchsorted(places, torch.tensor([start, start + size])).tolist())
