"""Sharding is real: what a rank holds falls with the layout."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from checkpointing.export import export_stage
from data.order import Cursor
from models.building import build_skeleton
from ops.linear import local
from tests.support.jobs import on_ranks, plan_for
from training.trainer import build_trainer

GIB = 2**30
LAYOUTS = {"parallel=single": 1, "hardware.devices=2": 2, "parallel=tp2": 2, "parallel=pp2": 2, "parallel=tp2pp2": 4}


def _state_bytes(plan, mesh):
    trainer = build_trainer(plan, mesh)
    trainer.engine.compute_gradients(trainer.task, next(trainer.feed.steps(Cursor())), 1)
    trainer.optimizer.step()
    weights = list(trainer.engine.stage.parameters())
    moments = [state[key] for state in trainer.optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    storages = ({local(tensor).untyped_storage() for tensor in group} for group in (weights, moments))  # some share one
    return [sum(storage.nbytes() for storage in group) for group in storages]


@pytest.mark.parametrize(
    ("layout", "shards"),
    [*LAYOUTS.items(), ("parallel=tp2pp2 hardware.devices=8", 8), ("parallel=ddp hardware.devices=2", 1)],
)
def test_parameter_and_optimizer_bytes(model_folder, corpus, tmp_path, layout, shards):
    plan = plan_for(tmp_path, f"model.path={model_folder('qwen3')}", f"data.path={corpus(False)}", *layout.split())
    for weights, moments in on_ranks(_state_bytes, plan):
        assert weights == pytest.approx(4 * plan.parameters / shards, rel=0.03)
        assert moments == pytest.approx(8 * plan.parameters / shards, rel=0.03)
        gradients = 2 * 2 * weights if shards == 8 else weights  # under PP, FSDP2 holds them and the weights whole
        assert weights + gradients + moments == pytest.approx(plan.to_json()["least_memory_gib"] * GIB, rel=0.03)


@pytest.fixture(scope="module")
def large_model(model_folder, tmp_path_factory):
    folder = shutil.copytree(model_folder("qwen3"), tmp_path_factory.mktemp("large") / "model")
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 20, "head_dim": 128}
    config = json.loads((folder / "config.json").read_text()) | sizes
    (folder / "config.json").write_text(json.dumps(config))
    parameters = build_skeleton("models.building.stock_model", config, ()).named_parameters()
    save_file({name: torch.ones(p.shape) for name, p in parameters}, folder / "model.safetensors")
    assert (folder / "model.safetensors").stat().st_size > GIB
    yield folder
    shutil.rmtree(folder)


def _memory_bytes(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _peak_growth(plan, mesh):
    before = _memory_bytes("VmRSS")
    stage = build_trainer(plan, mesh).engine.stage
    export_stage(stage, plan.model, plan.manifest, plan.model_files, plan.settings.output_dir / "hf", 0, 0)
    return _memory_bytes("VmHWM") - before


@pytest.mark.parametrize(("layout", "shards"), LAYOUTS.items())
@pytest.mark.slow
def test_peak_memory_while_loading_and_exporting_a_1_gb_model(large_model, corpus, tmp_path, layout, shards):
    plan = plan_for(tmp_path, f"model.path={large_model}", f"data.path={corpus(False)}", layout)
    peaks = on_ranks(_peak_growth, plan)
    assert sum(file.stat().st_size for file in (tmp_path / "hf").iterdir()) > 4 * plan.parameters
    shutil.rmtree(tmp_path / "hf")
    share = 4 * plan.parameters / shards
    assert all(0.9 * share < peak < share + 0.2 * GIB for peak in peaks), [peak / GIB for peak in peaks]
