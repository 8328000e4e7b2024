"""However a job ends, every process ends, and the user reads one cause."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from conf.errors import RunError
from tests.support.jobs import ROOT, command, offline_environment, on_ranks, plan_for, read_metrics


def _fail_on_rank_2(plan, mesh):
    if dist.get_rank() == 2:
        raise ValueError("the first cause")
    dist.all_reduce(torch.ones(1))


def test_a_failing_rank_is_the_only_one_reported(model_folder, corpus, tmp_path):
    plan = plan_for(tmp_path, f"model.path={model_folder('qwen3')}", f"data.path={corpus(False)}", "parallel=tp2pp2")
    with pytest.raises(RunError, match=r"(?s)^Rank 2 failed.*ValueError: the first cause$"):
        on_ranks(_fail_on_rank_2, plan)


def test_the_shells_variables_beat_the_configs(tmp_path):
    (tmp_path / "noting.py").write_text(
        "import os\ndef rate(*_, **__): return float(os.environ['FROM_SHELL'] + os.environ['FROM_CONFIG'])"
    )
    options = ["scheduler._target_=noting.rate", "hardware.env.FROM_SHELL=9", "hardware.env.FROM_CONFIG=25"]
    shell = {"FROM_SHELL": "0.", "PYTHONPATH": str(tmp_path)}
    result = command(
        *options, "train.max_steps=1", "hardware=cpu", "output_dir=run", cwd=tmp_path, env=shell, fresh=True
    )
    assert result.returncode == 0, result.stderr
    assert read_metrics(tmp_path / "run")[0]["lr"] == 0.25
    assert "hardware.env.FROM_SHELL is not used" in result.stdout


def _wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def _is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("ending", "code", "message"),
    [
        ("ctrl_c", 130, "Interrupted.\n"),
        ("rank_killed", 1, "Error: Rank 1 was killed by SIGKILL, so all ranks were stopped."),
        ("launcher_killed", -signal.SIGKILL, ""),
    ],
)
@pytest.mark.slow
def test_endings(model_folder, corpus, tmp_path, ending, code, message):
    options = [f"model.path={model_folder('qwen3')}", f"data.path={corpus(False)}", "hardware=cpu"]
    options += ["parallel=pp2", "parallel.virtual_stages=2"]
    job = subprocess.Popen(
        [sys.executable, ROOT / "train.py", *options, "train.max_steps=1000000", f"output_dir={tmp_path}"],
        env=offline_environment(tmp_path),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as a shell's foreground job has it
    )
    try:
        _wait_until(lambda: (tmp_path / "metrics.jsonl").exists() or job.poll() is not None)
        processes = psutil.Process(job.pid).children(recursive=True)
        ranks = sorted(process.pid for process in processes if os.getpgid(process.pid) == process.pid)
        assert len(ranks) == 2 < len(processes) - 2
        if ending == "ctrl_c":
            os.killpg(job.pid, signal.SIGINT)
        else:
            os.kill(ranks[1] if ending == "rank_killed" else job.pid, signal.SIGKILL)
        errors = job.communicate(timeout=60)[1]
    finally:
        job.kill()
    assert job.returncode == code
    assert errors.startswith(message)
    assert "Traceback" not in errors
    _wait_until(lambda: not any(map(_is_running, processes)))
