"""A job with all that a resume can get wrong: dropout, shuffling, several epochs, dropped rows and uneven shards."""

import subprocess
import sys

import torch
from safetensors.torch import load_file

from tests.support.forked import Forked
from tests.support.jobs import ROOT, offline_environment, read_metrics

STEPS = 12
SLOWLY = "task._target_=tests.support.tasks.Slow"
REPEATABLE = ("step", "loss", "grad_norm", "lr", "tokens", "label_tokens")


def job_options(model, data, dropout=0.1):
    return [
        "hardware=cpu",
        f"model.path={model}",
        f"model.config.text_config.attention_dropout={dropout}",
        f"data.path={data}",
        "data.max_length=112",
        "train.global_batch_size=4",
        f"train.max_steps={STEPS}",
        "optimizer.lr=0.003",
        "optimizer.eps=0.001",
    ]


def start(*arguments, cwd, env=None, fresh=False):
    line, env = [ROOT / "train.py", *map(str, arguments)], offline_environment(cwd) | (env or {})
    if not fresh:
        return Forked(line, cwd, env, joins_streams=True)
    return subprocess.Popen(
        [sys.executable, *line],
        cwd=cwd,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def steps_logged(folder):
    try:
        return (folder / "metrics.jsonl").read_text().count("\n")
    except FileNotFoundError:
        return 0


def repeatable_metrics(folder):
    return [{key: row[key] for key in REPEATABLE} for row in read_metrics(folder)]


def exported(folder):
    return {name: t for file in (folder / "hf").glob("*.safetensors") for name, t in load_file(file).items()}


def assert_same_run(folder, unbroken):
    assert len(read_metrics(folder)) == STEPS
    assert repeatable_metrics(folder) == repeatable_metrics(unbroken)
    assert (folder / "cut_rows.jsonl").read_text() == (unbroken / "cut_rows.jsonl").read_text()
    assert exported(unbroken)
    torch.testing.assert_close(exported(folder), exported(unbroken), rtol=0, atol=0)
