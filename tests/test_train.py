"""The command as users type it, offline."""

import json
import shutil
import subprocess

import pytest
import yaml

from data import demo
from tests.support.jobs import command, install_wheel, read_metrics
from tests.support.reference import stock_processor
from tests.support.tiny_models import load_stock

HEADLINE = ("model=qwen3_vl_8b", "hardware=ascend", "parallel=tp2pp2")
METRICS = ["step", "loss", "grad_norm", "lr", "tokens", "label_tokens", "tokens_per_s", "mfu", "peak_memory_mib"]
METRICS += ["data_wait_s", "compute_s", "checkpoint_s"]


def test_the_demo_learns_to_describe_unseen_pictures(tmp_path):
    result = command(cwd=tmp_path, fresh=True)
    assert (result.returncode, result.stderr) == (0, "")
    (run,) = tmp_path.glob("outputs/*/*")
    assert {path.name for path in run.iterdir()} == {
        "config.yaml",
        "plan.json",
        "metrics.jsonl",
        "status.json",
        "train.log",
        "checkpoints",
        "hf",
        "report.html",
        "commands.jsonl",
        "tensorboard",
        ".lock",
        ".upslope",
    }
    assert "attn_implementation: sdpa" in result.stdout
    assert result.stdout == f"{(run / 'train.log').read_text()}The report is {run / 'report.html'}\n"
    metrics = read_metrics(run)
    assert list(metrics[0]) == METRICS
    assert metrics[-1]["loss"] < metrics[0]["loss"] / 2

    model, processor = load_stock(run / "hf"), stock_processor(run / "hf")
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": demo.QUESTION}]}]
    prompt = processor.apply_chat_template(question, add_generation_prompt=True)
    images, captions = zip(*map(demo.example, range(demo.ROWS, demo.ROWS + 40)), strict=True)
    inputs = processor(text=[prompt] * len(images), images=list(images), return_tensors="pt")
    answers = model.generate(**inputs, max_new_tokens=12)[:, inputs["input_ids"].shape[1] :]
    assert tuple(processor.batch_decode(answers, skip_special_tokens=True)) == captions


def test_the_headline_job_plans(tmp_path):
    result = command(*HEADLINE, "dry_run=true", "output_dir=run", cwd=tmp_path, fresh=True)
    assert result.returncode == 0, result.stderr
    assert "8,767,123,696" in result.stdout
    plan = json.loads((tmp_path / "run" / "plan.json").read_text())
    assert plan["layout"] == {"dp": 2, "tp": 2, "pp": 2, "cp": 1, "ep": 1}
    assert (plan["world_size"], plan["fits"], len(plan["ops"])) == (8, True, 10)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


@pytest.mark.slow
def test_the_headline_job_rehearses(tmp_path):
    result = command(*HEADLINE, "rehearse=true", "output_dir=run", cwd=tmp_path, fresh=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "on 8 CPU ranks" in result.stdout
    assert result.stdout.count("gradients equal the stock model's") == 3
    assert "Resuming from" in result.stdout
    assert "The rehearsal passed. It could not check the npu kernels" in result.stdout
    assert not (tmp_path / "run" / "hf").exists()


@pytest.mark.slow
def test_a_sweep_of_rehearsals_over_the_families(model_folder, corpus, tmp_path):
    folders = ",".join(str(model_folder(name)) for name in ("idefics3", "qwen2", "llama_tied", "qwen3_moe", "qwen3_5"))
    result = command("-m", f"model.path={folders}", "parallel=tp2", "rehearse=true", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("The rehearsal passed") == 5
    assert "real tokenizer" not in result.stdout


@pytest.mark.slow
def test_a_sweep_with_chinese_and_spaced_paths(model_folder, corpus, tmp_path):
    shutil.copytree(model_folder("qwen3"), tmp_path / "模型 一")
    shutil.copy(corpus(False), tmp_path / "数据 (1).jsonl")
    paths = ("model.path=~/模型 一", "data.path=数据 (1).jsonl", "output_dir=~/输出 a=b")
    options = "-m", *paths, "parallel=single,pp2", "hardware=cpu"
    result = command(*options, cwd=tmp_path, env={"HOME": str(tmp_path)}, fresh=True)
    assert result.returncode == 0, result.stderr
    single, pipelined = (tmp_path / "输出 a=b" / job for job in "01")
    assert yaml.safe_load((pipelined / "config.yaml").read_text())["parallel"]["pp"] == 2
    assert [row["loss"] for row in read_metrics(pipelined)] == pytest.approx(
        [row["loss"] for row in read_metrics(single)]
    )


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    program, env = install_wheel(tmp_path)
    (tmp_path / "ops.py").write_text("raise SystemExit('a file in the working folder was imported')")
    result = subprocess.run(
        [program, "train.max_steps=2", "parallel=tp2pp2", "hardware=cpu", "output_dir=run"],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert len(read_metrics(tmp_path / "run")) == 2
