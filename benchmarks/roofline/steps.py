"""One step of a planned job on the meta device: by Upslope's own trainer, and by stock transformers with TRL."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.roofline.kernels import on_meta
from benchmarks.roofline.timeline import Timeline
from benchmarks.roofline.trace import Trace, size_of
from conf.tasks import spec_of, start_task
from data.batch import collate
from data.conversation import Picture
from data.order import Cursor
from data.samples import RowSize, Sample
from data.schedule import Step
from models.building import parse_config, stock_model
from models.source import merge
from models.tokenizer import load_encoder, write_builtin_tokenizer
from models.undescribed import find_layers
from parallel.mesh import Mesh
from planning.plan import Plan
from planning.timing import Machine
from training.engine import Engine
from training.optimizer import parameter_groups
from training.policy import TaskContext
from training.trainer import build_packer, build_stage

PICTURE_SIDE = 512
_META = torch.device("meta")


@dataclass(frozen=True)
class Job:
    """Every sample is full and labelled throughout. Under a vision model, each has one picture."""

    plan: Plan
    machine: Machine
    vision: Any
    sample: Sample

    @classmethod
    def of(cls, plan: Plan, machine: Machine, scratch: Path) -> "Job":
        config, length, vision = plan.model.files.config, plan.data.max_length, None
        ids, pictures = np.ones(length, dtype=np.int64), []
        is_image = np.zeros(length, dtype=bool)
        if plan.model.files.family.tower:
            if (folder := plan.model.files.tokenizer_folder) is None:
                write_builtin_tokenizer(folder := scratch / "tokenizer", config)
            vision = load_encoder(folder, config, plan.settings.data).images
            vision.limit_pixels(PICTURE_SIDE**2)
            Image.new("RGB", (PICTURE_SIDE, PICTURE_SIDE)).save(file := scratch / "picture.png")
            tokens = vision.tokens(picture := Picture(str(file), PICTURE_SIDE, PICTURE_SIDE))
            ids[1 : 1 + len(tokens)], pictures = tokens, [(1, picture)]
            is_image = ids == vision.image_token_id
        return cls(plan, machine, vision, Sample(ids, (np.arange(length) > 0) & ~is_image, pictures, is_image, length))

    @property
    def rows(self) -> int:
        budget = self.plan.settings.train.global_batch_tokens
        return max(budget // len(self.sample.ids), 1) if budget else self.plan.settings.train.global_batch_size

    def images(self, samples: int) -> list[Image.Image]:
        return [Image.new("RGB", (PICTURE_SIDE, PICTURE_SIDE))] * samples

    @contextmanager
    def tracing(self, rank: int) -> Iterator[tuple[Callable[[Callable[[], None]], Timeline], Trace]]:
        """Gives a function that runs a step twice and counts the second, since the first sets much up."""
        device = self.plan.devices.type
        trace = Trace(Timeline(self.machine))

        def count(step: Callable[[], None]) -> Timeline:
            with trace:
                step()
                trace.timeline = Timeline(self.machine)
                step()
            return trace.timeline

        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=self.plan.layout.world_size)
        try:
            with on_meta(trace, device):
                yield count, trace
        finally:
            dist.destroy_process_group()
            _clear_sharding_prop_cache()  # which holds this rank's meshes


def trace_upslope(job: Job, pp_rank: int) -> tuple[Timeline, int]:
    """Also the number of micro-batches."""
    plan, layout, sample = job.plan, job.plan.layout, job.sample
    task = plan.settings.task.bind()()
    each = spec_of(task).sequences_together
    labels, image_tokens = int(sample.labelled.sum()), int(sample.is_image.sum())
    size = RowSize(None, (len(sample.ids),) * each, labels * each, image_tokens * each, len(sample.ids) * each)
    batches = []
    for pack in build_packer(plan).deal([size] * job.rows)[0]:
        pixels = job.vision.pixels(job.images(each * len(pack))) if job.vision and not pp_rank else None
        batches.append(collate([sample] * each * len(pack), job.vision, plan.packs, pixels))
    feed: Any = SimpleNamespace(steps=lambda _: iter([Step(None, [size] * job.rows, [], batches)]))

    with job.tracing(pp_rank * layout.world_size // layout.pp) as (count, _):
        mesh: Any = Mesh(layout, _META)
        mesh.all_gather_object = lambda value: [value] * layout.world_size
        stage = build_stage(plan, mesh, job.vision)
        engine, optimizer = Engine(stage, 0, 0), plan.settings.optimizer.bind()(parameter_groups(stage.parameters()))
        start_task(task, TaskContext(engine, None, frozenset(), [], 1, None, Path(), {}, None), None)

        def step() -> None:
            engine.compute_gradients(task, next(task.steps(feed, Cursor())), 1)
            engine.scale_gradients(0.5)
            engine.update(optimizer)

        return count(step), len(batches)


def trace_trl(job: Job) -> Timeline:
    """TRL at its best: Upslope's micro-batch, no padding, recomputation only where Upslope needs it, and on CUDA Liger.

    It has FSDP2 over all the devices, since it has no other layout for these models.
    """
    from trl import SFTTrainer

    plan, world = job.plan, job.plan.layout.world_size
    own = -(-job.rows // world)
    size = min(plan.layout.micro_batch_size, own)
    ids = torch.from_numpy(job.sample.ids).repeat(size, 1)
    inputs = {"input_ids": ids, "labels": ids.where(torch.from_numpy(job.sample.labelled), -100)}
    inputs |= {"attention_mask": torch.ones_like(ids)} | (
        job.vision.stock_inputs([one for _, one in job.sample.pictures] * size, ids) if job.vision else {}
    )
    accelerator = SimpleNamespace(parallelism_config=None, num_processes=world, gather_for_metrics=lambda value: value)
    trainer = SimpleNamespace(accelerator=accelerator, aux_loss_enabled=False, compute_loss_func=None, _tp_size=1)
    vars(trainer).update(label_smoother=None, _metrics={"train": defaultdict(list)}, _total_train_tokens=0)
    trainer.args = SimpleNamespace(loss_type="nll", average_tokens_across_devices=False)

    with job.tracing(0) as (count, trace), _as_trl_runs(plan.devices.type):
        trainer.model = model = _peer_model(plan, trace)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, fused=True)

        def step() -> None:
            for _ in range(-(-own // size)):
                moved = {name: tensor.to(_META, non_blocking=True) for name, tensor in inputs.items()}
                SFTTrainer.compute_loss(trainer, model, moved, num_items_in_batch=1).backward()
            nn.utils.clip_grad_norm_(trained, 1.0, foreach=False)
            optimizer.step()
            optimizer.zero_grad()

        return count(step)


def _as_trl_runs(device: str) -> ExitStack:
    """Autocast and TRL's own kernels, both of which look for a real device."""
    linear, stack = F.linear, ExitStack()

    def _autocast(*inputs: Any) -> list[Any]:
        return [tensor if tensor is None else tensor.bfloat16() for tensor in inputs]

    def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)

    stack.enter_context(patch.object(F, "linear", lambda *inputs: linear(*_autocast(*inputs))))
    stack.enter_context(patch.object(torch, "is_autocast_enabled", lambda kind="cuda": kind == "meta"))
    stack.enter_context(patch.object(torch, "get_autocast_dtype", lambda _: torch.bfloat16))
    if device == "cuda":
        stack.enter_context(patch("trl.kernels.chunked_logprob._addmm_fp32", add_product))
        for module in ("kernels.chunked_logprob", "trainer.utils"):
            stack.enter_context(patch(f"trl.{module}._use_triton", lambda _: True))
    return stack


def _peer_model(plan: Plan, trace: Trace) -> Any:
    import peft
    from trl.trainer.utils import add_fused_lm_head

    with _META:
        model = stock_model(parse_config(merge(plan.model.files.config, {"use_cache": False}))).train()
    model.set_attn_implementation("sdpa")
    if plan.model.files.family.experts:
        model.set_experts_implementation("grouped_mm")  # its best, though an NPU lacks that operator
    for name, weight in model.named_parameters():
        weight.requires_grad_(plan.model.files.family.part_of(name) not in plan.settings.model.freeze)
    if plan.devices.type == "cuda":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        # Its kernel for experts sizes tensors by the routing, which a trace lacks.
        dense = {"swiglu": False} if plan.model.files.family.experts else {}
        _apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=False, **dense)
    add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    layers = find_layers(model, plan.model.files.family)
    if plan.layout.recompute.mode in ("selective", "full"):
        model.activation_checkpointing_enable()
    if plan.model.adapter:
        shape = plan.model.adapter.shape
        for name in shape.quantised:
            if isinstance(layer := model.get_submodule(name.rpartition(".")[0]), nn.Linear):
                layer.forward = lambda hidden, layer=layer: _Unpacking.apply(hidden, layer.weight, trace)
        model = peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=shape.r, target_modules=shape.modules))
    if (world := plan.layout.world_size) > 1:
        policy, mesh = MixedPrecisionPolicy(torch.bfloat16, torch.float32), init_device_mesh("meta", (world,))
        for unit in (*layers, model):
            fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model


class _Unpacking(torch.autograd.Function):
    """As bitsandbytes does it: one kernel unpacks the weight, for each of the two products."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, trace: Trace) -> Tensor:
        ctx.weight, ctx.trace = weight, trace
        trace.kernel(weight, 1.25 * size_of(weight))
        return hidden.bfloat16() @ weight.T

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        ctx.trace.kernel(ctx.weight, 1.25 * size_of(ctx.weight))
        return upstream @ ctx.weight, None, None
