"""Upslope's one command: compose, plan, dispatch. See `python train.py --help`."""

import contextlib
import tempfile
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from conf.command_line import run_command_line
from conf.environment import added_environment
from conf.errors import RunError
from conf.schema import Settings
from conf.settings import CONFIG_DIR, read_settings
from launchers.local import LocalLauncher
from ops.npu.diagnosis import allow_torch_npu
from planning.checks import check_component, check_output_dir, check_settings
from planning.hardware import Placement, place

_SLOW_IMPORTS = ("torch.distributed.pipelining", "transformers.modeling_utils", "transformers.processing_utils")


@hydra.main(config_path=str(CONFIG_DIR), config_name="config", version_base="1.3")
def compose_and_run(config: DictConfig) -> None:
    output_dir = Path(HydraConfig.get().runtime.output_dir)
    try:
        settings = read_settings(config, HydraConfig.get().overrides.task).changed(output_dir=output_dir)
        with added_environment(settings.hardware.env):
            run(settings)
    except RunError as error:
        if HydraConfig.get().mode is RunMode.RUN:
            error.exit()
        raise  # Hydra goes on with a sweep's other jobs, and raises this at the end
    finally:
        with contextlib.suppress(OSError):
            output_dir.rmdir()  # only if a mistake left it empty


def run(settings: Settings) -> None:
    check_settings(settings)
    check_output_dir(settings)
    placement = place(settings)
    with added_environment(placement.environment):
        dispatch(settings, placement)


def dispatch(settings: Settings, placement: Placement) -> None:
    device = "cpu" if settings.rehearse or settings.dry_run else placement.device
    allow_torch_npu(device == "npu")
    check_component(settings, "cluster")
    launcher = LocalLauncher() if settings.rehearse else settings.cluster.bind()()
    if not settings.dry_run:
        libraries = ("torch_npu" if device == "npu" else "ops.npu.absent", *_SLOW_IMPORTS)
        launcher.prepare(device, {} if settings.rehearse else placement.environment, libraries)

    # These import torch, which a mistake in the config should not have to wait for.
    from stages.plan import plan_job
    from stages.rehearse import rehearse
    from stages.train import train

    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=settings.output_dir) as scratch:
        plan = plan_job(settings, placement, Path(scratch))
        if settings.rehearse:
            rehearse(plan, Path(scratch), launcher.launch)
        elif not settings.dry_run:
            launcher.launch(train, plan, placement.layout.world_size)


def main() -> None:
    allow_torch_npu(False)  # until it is known to work and to be wanted
    run_command_line(compose_and_run)


if __name__ == "__main__":
    main()
