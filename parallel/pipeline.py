"""Pipeline parallelism: torch's 1F1B schedule over micro-batches of any length.

Every stage holds the micro-batches already, so the schedule hands out only their indices. Its buffers have
one shape, so what travels is padded to the step's longest micro-batch and the schedule is rebuilt each step.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from parallel.mesh import Mesh


class OtherStageLayer(nn.Module):
    """Holds the place of a layer on another stage, so that the remaining weights keep their names."""

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states


def run_pipeline(stage: nn.Module, count: int, buffer: Tensor, mesh: Mesh, backward: bool) -> None:
    """Call `stage(received, index=...)` for `count` micro-batches. The last stage returns each one's loss.

    `buffer` is a meta tensor with the shape and dtype of what one stage sends to the next.
    """
    indices = torch.arange(count)
    buffer = buffer.requires_grad_(backward)
    loss = torch.empty((), device="meta", requires_grad=backward)
    pipeline_stage = PipelineStage(
        stage,
        mesh.pp_rank,
        mesh.layout.pp,
        mesh.device,
        input_args=(indices[:1] if mesh.is_first_stage else buffer,),
        output_args=(loss if mesh.is_last_stage else buffer,),
        group=mesh.devices.get_group("pp"),
    )
    schedule = Schedule1F1B(pipeline_stage, count, loss_fn=lambda loss, _: loss, scale_grads=False)
    run = schedule.step if backward else schedule.eval
    inputs = (indices,) if mesh.is_first_stage else ()
    run(*inputs, index=indices, target=indices, return_outputs=False)
