"""What docs/architecture.md promises of the source, and the names that the docs give to users."""

import importlib
import re
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.jobs import ROOT

DOCUMENTED = {
    "training.tasks": "Task SupervisedFineTuning Pretraining Scored",
    "training.dpo": "Dpo",
    "training.grpo": "Grpo",
    "training.policy": "PolicyTask TaskContext",
    "training.callbacks": "Callback",
    "training.sampling": "sample",
    "training.optimizer": "adamw",
    "training.schedules": "constant linear cosine warmup_stable_decay",
    "conf.tasks": "TaskConfig PolicyConfig TaskSpec",
    "data.rewards": "Attempt",
    "models.building": "stock_model",
    "models.families": "Family",
    "launchers.local": "LocalLauncher",
    "launchers.slurm": "SlurmLauncher",
    "stages.sweep": "StartSweep",
}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SOURCE = {
    str(path.relative_to(ROOT)): path.read_text()
    for name in PROJECT["tool"]["mypy"]["files"]
    for path in ([ROOT / name] if name.endswith(".py") else (ROOT / name).rglob("*.py"))
}


def files_with(pattern):
    return {name for name, text in SOURCE.items() if re.search(pattern, text)}


@pytest.mark.parametrize("module", DOCUMENTED)
def test_a_documented_name_is_defined_where_the_docs_say(module):
    assert {getattr(importlib.import_module(module), name).__module__ for name in DOCUMENTED[module].split()} == {
        module
    }


def test_every_file_that_the_page_names_exists():
    named = re.findall(r"`(\w+/[\w/.]*|\w+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 30 and [name for name in named if not (ROOT / name).exists()] == []


def test_no_code_asks_which_task_it_has():
    own = ("tasks", "policy", "dpo", "kto", "grpo", "distill", "reward_model", "rollouts/task", "rollouts/judge")
    tasks = {f"training/{name}.py" for name in own} | {"conf/tasks.py"}
    asking = files_with(
        r"(?<!-)\b(Dpo|Kto|Grpo|Distill|RewardModelling|Pretrain|Policy)"
        r"(Config|Task|ing)?\b(?! )|SupervisedFineTuning|task\.target\b"
    )
    assert asking - tasks == {"checkpointing/format.py", "stages/proof.py"}  # format 2's stop tokens; a twin's own loss


def test_each_subject_has_one_home():
    assert files_with(r"(?<!def )shard_model\(") == {"models/loading.py"}
    assert {name.partition("/")[0] for name in files_with(r"\.manifest\.\w|\bManifest\(")} == {"checkpointing"}
    assert {name for name in files_with(r"non_blocking=|pin_memory\(") if "benchmarks" not in name} == {"ops/device.py"}
    assert files_with(r"(?<!def )decode_picture\(") == {"models/vision/frontend.py", "data/video.py"}


def test_the_wheels_ranges_hold_the_tested_versions():
    lines = (
        line.partition("#")[0].strip()
        for path in ROOT.glob("requirements*.txt")
        for line in path.read_text().splitlines()
    )
    pins = [Requirement(line) for line in lines if line and not line.startswith("-")]
    project = PROJECT["project"]
    ranges = {
        one.name: one
        for one in map(Requirement, sum(project["optional-dependencies"].values(), project["dependencies"]))
    }
    common = re.findall(r"(?m)^[\w.-]+", (ROOT / "requirements-common.txt").read_text())
    assert set(common) <= ranges.keys() <= {pin.name for pin in pins}
    for pin in (pin for pin in pins if pin.name in ranges):
        assert all(one.version in ranges[pin.name].specifier for one in pin.specifier), pin
