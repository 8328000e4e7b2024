"""The command's answers that come before torch is imported."""

import os

import pytest
import yaml

from conf.defaults import CONFIG_DIR
from conf.settings import compose_settings, spell_settings
from tests.support.jobs import command

OPTIONS = [f"{path.parent.name}={path.stem}" for path in sorted(CONFIG_DIR.glob("*/*.yaml"))]


@pytest.fixture
def quick(tmp_path):
    def run(*arguments, **env):
        result = command(*arguments, cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"} | env, fresh=True)
        lines = result.stderr.splitlines()
        imported = {line.split("|")[-1].strip() for line in lines if line.startswith("import time")}
        assert "hydra" in imported
        assert "torch" not in imported
        result.stderr = "\n".join(line for line in lines if not line.startswith("import time"))
        return result

    return run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+model.typo=1", "Unknown key model.typo. Did you mean model."),
        ("train.max_step=1", "Did you mean train.max_steps?"),
        ("lr=1", "Did you mean optimizer.lr?"),
        ("paralel=tp2", "Did you mean parallel?"),
        ("model=qwen3vl_8b", "Did you mean model=qwen3_vl_8b?"),
        ("train.max_steps=ten", "train.max_steps=ten is not valid: it must be a valid integer"),
        ("train.max_steps=0", "greater than or equal to 1"),
        ("train.precision=bfloat16", "Did you mean train.precision=bf16?"),
        ("model.freeze=[visual]", "Did you mean model.freeze=vision?"),
        ("ops_implementation.attn_implementation=spda", "attn_implementation=sdpa?"),
        (
            "model=qwen2_vl_7b parallel=tp8",
            "28 attention heads or 4 key-value heads. The nearest valid value is parallel.tp=4",
        ),
        ("model=qwen3_vl_8b parallel.pp=35", "parallel.pp=34"),
        ("parallel=tp2pp2 hardware.devices=6", "hardware.devices=4"),
        ("parallel=single hardware.devices=2", "hardware.devices=1"),
        ("data.packing=false hardware.devices=3", "train.global_batch_size=15"),
        ("scheduler=constant scheduler.min_lr=0", "has no key scheduler.min_lr"),
        ("model=qwen3_8b model.freeze=[vision]", "reads only text"),
        ("model.pretrained=true", "needs model.path"),
        ("data.path=/数据/不存在 (1).json".replace(" ", "_"), "/数据/不存在_(1).json does not exist"),
        ("data.path=my file.json", '"file.json" is not a key=value pair'),
        ("model=Qwen/Qwen3-8B", "Did you mean model.path=Qwen/Qwen3-8B?"),
        ("data=rows.json", "Did you mean data.path=rows.json?"),
        ("data.path=[/no/a.json,/no/b.json]", "/no/a.json does not exist"),
        ("data.mixture=[{path:/no/a.json}]", "needs a weight"),
        ("data.columns.instuction=q", "Did you mean data.columns.instruction?"),
        ("data.format=MossInstructionHandler", "Did you mean data.format=MOSSInstructionHandler?"),
        ("data.template=lama3", "Did you mean data.template=llama3?"),
        ("data.streaming=true", "describes your own file"),
        ("train.validate_steps=5", "needs data to validate on"),
        ("train.global_batch_tokens=9999 train.global_batch_size=4", "both size a step"),
        ("stages=[prepare,export]", "must follow one another"),
        ("model=null", "model=null is not valid"),
        ("model.architecture.hidden_size=8", "change it with model.config.KEY"),
        ("scheduler.warmup_ratio=null", "scheduler.warmup_ratio=null is not valid: it needs a value"),
        ("model.config.text_config.num_key_value_heads=3", "must divide its num_attention_heads"),
        ("model.config.text_config.hidden_size=32", "out_hidden_size=32"),
        ("model=qwen3_8b model.path=/no/such/folder dry_run=true", "there is no folder"),
        ("fp8.margin=1", "Add fp8=hybrid"),
        ("fp8=hybrid fp8.amax_compute_algo=recent", "Did you mean fp8.amax_compute_algo=most_recent?"),
        ("seed=1,2", "--multirun"),
        ("seed=${nowhere}", "seed cannot be resolved"),
        ("-m parallel.tp=3,5", "In the sweep's job with parallel.tp=3"),
        ("-m output_dir=a,b", "whole sweep's folder"),
        ("hardware=npu", "Did you mean hardware=ascend?"),
        ("-m parallel=tp2,tp3", "The choices are"),
        ("model=qwen3_vl_8b hardware=ascend parallel=tp2pp2", "add dry_run=true to print the plan, or rehearse=true"),
    ],
)
def test_a_mistake_exits_2_with_its_fix(quick, tmp_path, arguments, message):
    result = quick(*arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_an_earlier_run_is_not_overwritten(quick, tmp_path):
    (tmp_path / "run" / "hf").mkdir(parents=True)
    result = quick("output_dir=~/run", HOME=str(tmp_path))
    assert result.returncode == 2
    assert f"{tmp_path}/run holds an earlier run" in result.stderr


def test_help(quick):
    assert "tp2pp2" in quick("--help").stdout


def test_cfg_job_between_overrides(quick):
    config = yaml.safe_load(quick("parallel=tp2pp2", "--cfg", "job", "data.path=~/数据 a.json").stdout)
    assert (config["parallel"]["pp"], config["data"]["path"]) == (2, "~/数据 a.json")


@pytest.mark.parametrize(
    ("typed", "offered"), [("parallel=tp2p", "parallel=tp2pp2"), ("train.max_s", "train.max_steps=")]
)
def test_tab_completion(quick, typed, offered):
    assert quick("-sc", "query=bash", COMP_LINE=f"python train.py {typed}").stdout.split() == [offered]


@pytest.mark.slow
def test_every_option_composes():
    assert len(OPTIONS) > 25
    assert all(compose_settings(option).seed == 42 for option in OPTIONS)


@pytest.mark.parametrize(
    "path", ["/数据/模型 a=b,c(1)", "/a/it's", '/a/"b"', "/a/b\\", "/a/[1]", "/a/$(b)", "1e-4", "007"]
)
def test_a_path_is_taken_as_typed(path):
    assert compose_settings(f"model.path={path}").model.path == path


def test_a_secret_reaches_the_ranks_but_not_the_config_file(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    settings = compose_settings("hardware.env.MY_TOKEN=hunter2", "hardware.env.CUDA_VISIBLE_DEVICES=0,1")
    assert settings.hardware.env == {"MY_TOKEN": "hunter2", "CUDA_VISIBLE_DEVICES": "0,1"}
    (tmp_path / "config.yaml").write_text(spell_settings(settings))
    written = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert written["hardware"]["env"] == {"MY_TOKEN": "${oc.env:MY_TOKEN}", "CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_experiment_that_was_saved_on_windows(quick, tmp_path, encoding):
    (tmp_path / "mine" / "experiment").mkdir(parents=True)
    lines = ["# @package _global_", "defaults:", "  - override /parallel: tp2", "data:", "  path: 数据\\a.json", ""]
    (tmp_path / "mine" / "experiment" / "win.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    result = quick("--config-dir", str(tmp_path / "mine"), "experiment=win")
    assert "/数据/a.json does not exist" in result.stderr
