"""Ways to run Upslope from a test: as a command, or as real ranks with a function of the test's own."""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

import dispatch
from conf.settings import compose_settings
from parallel.devices import find_devices
from parallel.shards import gather
from planning.planner import make_plan
from stages.checks import check_settings
from stages.train import joined, run_stages
from tests.support.forked import python, warm_launcher
from training.callbacks import Callback
from training.trainer import build_trainer

ROOT = Path(__file__).parents[2]
_ON_CPU = ["hardware=cpu", "hardware.peak_tflops=1"]  # or each rank would measure it


def command(*arguments, cwd, env=None, fresh=False):
    """Run train.py offline, with an empty model cache."""
    return python(ROOT / "train.py", *arguments, cwd=cwd, env=offline_environment(cwd) | (env or {}), fresh=fresh)


def offline_environment(folder):
    return os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "empty_cache")}


def install_wheel(folder):
    """The `upslope` command of a wheel that is built from the checkout, and its environment."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"upslope"}
    subprocess.run([*pip, "install", "--dry-run", "--no-index", wheel], check=True)  # this environment is all it needs
    subprocess.run([*pip, "install", "--no-deps", "--no-index", "--target", folder / "site", wheel], check=True)
    return folder / "site/bin/upslope", offline_environment(folder) | {"PYTHONPATH": str(folder / "site")}


def plan_for(folder, *overrides):
    on_cpu = [] if any(override.startswith("hardware=") for override in overrides) else _ON_CPU
    unsaved = [] if any(override.startswith("checkpoint") for override in overrides) else ["checkpoint=none"]
    settings = compose_settings(
        *on_cpu, *unsaved, "data.workers=0", "observe.tensorboard=false", f"output_dir={folder}", *overrides
    )
    folder.mkdir(parents=True, exist_ok=True)
    check_settings(settings)
    return make_plan(settings, find_devices(settings), Path(tempfile.mkdtemp(prefix="scratch", dir=folder)))


def on_ranks(work, plan):
    """What `work(plan, mesh)` returns on each of the plan's ranks."""
    world_size = plan.layout.world_size
    warm_launcher(plan.devices.type).launch(_save_result, (work, plan), world_size)
    return [torch.load(plan.settings.output_dir / f"{rank}.pt", weights_only=False) for rank in range(world_size)]


def run_here(*overrides):
    """The whole command but for Hydra's own files, without the seconds that a new process takes."""
    warm_launcher()
    dispatch.run(compose_settings(*map(str, overrides)))


def rehearse_here(folder, *overrides):
    """What the job's log and its twin's have."""
    run_here(*overrides, "rehearse=true", "data.workers=0", f"output_dir={folder}")
    return (folder / "train.log").read_text() + (folder / "rehearsal/train.log").read_text()


def _save_result(job, rank):
    work, plan = job
    with joined(plan, rank) as mesh:
        torch.save(work(plan, mesh), plan.settings.output_dir / f"{rank.index}.pt")


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


class _GradientRecorder(Callback):
    def __init__(self, stage):
        self.stage, self.steps = stage, []

    def on_gradients(self, step, result):
        parameters = self.stage.model.named_parameters()
        self.steps.append({name: gather(p.grad).cpu().clone() for name, p in parameters if p.grad is not None})


def train_and_record(plan, mesh):
    """The whole run. Returns each step's whole gradients, for the weights of this rank's stage."""
    trainer = build_trainer(plan, mesh)
    recorder = _GradientRecorder(trainer.engine.stage)
    run_stages(plan, trainer, [recorder])
    return recorder.steps
