"""Checks a job, claims its folder, plans it, and hands it to a launcher."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from checkpointing.resume import find_start, holds_a_run
from conf.components import check_target
from conf.environment import added_environment, is_submitted
from conf.errors import RunError, UserError
from conf.schema import DeviceType, Settings
from conf.settings import read_settings
from launchers import Launcher
from launchers.joined import RankEnv, run_as_rank
from launchers.local import LocalLauncher
from launchers.slurm import Job, Request, SlurmLauncher, requeueing
from launchers.slurm_commands import live_state
from ops.npu.diagnosis import allow_torch_npu
from parallel.devices import Devices, find_devices
from run_folder.files import claimed, log_to, note_command, read_status, scratch_folder
from run_folder.names import LOG, RECIPE, REHEARSAL
from run_folder.ownership import growing, replace_file
from run_folder.status import LIVE, record, refuse_if_queued, run_recorded
from stages.checks import check_later_stages, check_settings, with_ranks
from stages.clashes import check_outputs, growing_names, keep_export_record

_SLOW_IMPORTS = ("torch.distributed.pipelining", "transformers.modeling_utils", "transformers.processing_utils")
_HANDOVER_SECONDS = 60  # for the submitter, or the job's last attempt, to let go of the folder


def run(settings: Settings, submitted: bool = False) -> Job | None:
    """Return the Slurm job, if one was submitted and is to be followed."""
    allow_torch_npu(False)  # until it is known to work and to be wanted
    with added_environment(settings.hardware.env):
        if rank_env := RankEnv.find(even_alone=submitted):
            run_as_rank(settings, rank_env, submitted, partial(_lead_ranks, settings, rank_env))
            return None
        check_settings(settings)
        check_target("cluster", settings.cluster)
        with requeueing(settings, leads=True):
            return _lead(settings, settings.cluster.bind()())


def run_submitted(config: Path) -> None:
    """Where each task of a Slurm job starts."""
    loaded = OmegaConf.load(config)
    assert isinstance(loaded, DictConfig)
    try:
        run(read_settings(loaded, ()), submitted=True)
    except RunError as error:
        error.exit()


def _lead_ranks(settings: Settings, rank_env: RankEnv, launcher: Launcher) -> None:
    settings = with_ranks(settings, rank_env.nodes, rank_env.node_size)
    check_settings(settings)
    _lead(settings, launcher)


def _lead(settings: Settings, launcher: Launcher | SlurmLauncher) -> Job | None:
    is_trial, submits = settings.is_trial, isinstance(launcher, SlurmLauncher)
    check_later_stages(settings)
    if settings.stages == ["chat"]:
        _chat(settings, launcher)
        return None
    check_outputs(settings)
    if not settings.needs_ranks:
        if submits:
            raise UserError(
                f"stages=[{settings.stages[0]}] needs no device, and runs where it is typed. Remove cluster=slurm."
            )
        with claimed(settings, 0), _writing(settings):
            _run_without_ranks(settings)
        return None
    if isinstance(launcher, SlurmLauncher):
        launcher.check(settings.output_dir, not is_trial)
    devices = find_devices(settings, elsewhere=submits)
    # A trial leaves the files of a run that is already in the folder as they are.
    writes = not (is_trial and (holds_a_run(settings) or read_status(settings.output_dir).get("state") in LIVE))
    names = [LOG] * writes + [REHEARSAL] * settings.rehearse
    with (
        added_environment(devices.environment),
        growing(settings.output_dir, names) if is_trial else _owning(settings),
    ):
        device = "cpu" if is_trial or submits else devices.type
        allow_torch_npu(device == "npu")
        ranks = LocalLauncher() if settings.rehearse else launcher
        if not (settings.dry_run or isinstance(ranks, SlurmLauncher)):
            # So ranks that are forked share one import of their own code too.
            libraries = *_libraries(device), "stages.rehearse" if settings.rehearse else "stages.train"
            ranks.prepare(device, {} if settings.rehearse else devices.environment, libraries)

        if "prepare" in settings.stages and not is_trial:
            _prepare(settings)
        with scratch_folder(settings.output_dir, is_claimed=not is_trial) as scratch:
            job = _plan_and_launch(settings, devices, scratch, writes, ranks)
        if is_trial and writes:
            record(settings.output_dir, "rehearsed" if settings.rehearse else "planned")
    return job


def _plan_and_launch(
    settings: Settings, devices: Devices, scratch: Path, writes: bool, launcher: Launcher | SlurmLauncher
) -> Job | None:
    # These import torch, which a mistake in the config should not have to wait for.
    from stages.plan import plan_job, settings_for_nodes
    from stages.rehearse import rehearse
    from stages.train import evaluate_alone, train

    if translation := settings.translation:  # first, since it explains the keys that the plan may refuse
        log_to(settings.output_dir if writes else None).info(translation.describe())
    plan, evaluation = plan_job(settings, devices, scratch, writes)
    if translation and writes:
        replace_file(settings.output_dir / RECIPE, translation.experiment)
    layout = plan.layout if plan else devices.arrange(settings.parallel)
    if not settings.is_trial:
        note_command(settings)
    if isinstance(launcher, SlurmLauncher):
        request = Request.of(devices.type, layout, settings)
        if not settings.dry_run:
            return launcher.submit(request, settings_for_nodes(settings, devices, plan), run_submitted)
        print(launcher.script(request))
    elif settings.rehearse and plan:
        rehearse(plan, scratch, launcher.launch)
    elif not settings.dry_run:
        work: Any = train if plan else evaluate_alone
        job = (plan, evaluation) if plan else evaluation
        run_recorded(settings.output_dir, partial(launcher.launch, work, job, layout.world_size))
    return None


def _libraries(device: DeviceType) -> tuple[str, ...]:
    return "torch_npu" if device == "npu" else "ops.npu.absent", *_SLOW_IMPORTS


def _chat(settings: Settings, launcher: object) -> None:
    if not isinstance(launcher, LocalLauncher):
        raise UserError("chat starts its own ranks beside this terminal. Run it without srun, torchrun or a cluster.")
    devices = find_devices(settings)
    with added_environment(devices.environment), tempfile.TemporaryDirectory(prefix="upslope-") as scratch:
        if not settings.dry_run:
            allow_torch_npu(devices.type == "npu")
            launcher.prepare(devices.type, devices.environment, _libraries(devices.type))
        from stages.chat import chat

        chat(settings, devices, Path(scratch), launcher)


def _run_without_ranks(settings: Settings) -> None:
    if settings.stages == ["prepare"]:
        _prepare(settings)
        return
    from stages.export import export

    export(settings)


def _prepare(settings: Settings) -> None:
    from stages.prepare import prepare

    with scratch_folder(settings.output_dir, is_claimed=True) as scratch:
        prepare(settings, scratch)


@contextmanager
def _owning(settings: Settings) -> Iterator[None]:
    refuse_if_queued(settings.output_dir, live_state)
    with claimed(settings, _HANDOVER_SECONDS if is_submitted() else 0):
        if "train" in settings.stages:
            find_start(settings, warn=lambda _: None)  # the plan repeats this, and shows the warnings
        with _writing(settings):
            yield


@contextmanager
def _writing(settings: Settings) -> Iterator[None]:
    if not settings.is_trial:
        keep_export_record(settings)
    with growing(settings.output_dir, growing_names(settings)):
        yield
