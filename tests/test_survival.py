"""The command under kills, signals, other launchers and sweeps."""

import contextlib
import csv
import json
import random
import signal
import time

import psutil
import pytest

from tests.support.jobs import command
from tests.support.slurm import wait_until
from tests.support.survival import SLOWLY, assert_same_run, job_options, start, steps_logged

pytestmark = pytest.mark.xdist_group("survival")  # one unbroken run


@pytest.fixture(scope="module")
def job(model_folder, corpus):
    options = job_options(model_folder("qwen3_vl_tied"), corpus(True))
    return [*options, "hardware.devices=2", "checkpoint.save_steps=1", "checkpoint.keep_max=1", "output_dir=run"]


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    result = command(*job, cwd=folder)
    assert (result.returncode, result.stderr) == (0, "")
    return folder / "run"


def family(process):
    """The launcher, the ranks and their workers. Slurm and the system signal them all."""
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def signal_all(members, number):
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.send_signal(number)


@pytest.mark.slow
def test_kill_9_at_any_moment_changes_nothing(job, unbroken, tmp_path):
    run, chance, left_unfinished = tmp_path / "run", random.Random(0), []
    for first, mid_save in [(1, True), (4, False), (7, True), (10, False)]:
        step = chance.randrange(first, first + 3)
        process = start(*job, cwd=tmp_path)
        wait_until(lambda: steps_logged(run) >= step or process.poll() is not None)  # noqa: B023
        members = family(process)
        time.sleep(0 if mid_save else chance.uniform(0, 0.1))
        while mid_save and not any(run.glob("checkpoints/.*.partial")) and process.poll() is None:
            time.sleep(0.001)
        signal_all(members, signal.SIGKILL)
        assert "Error" not in process.communicate()[0]
        left_unfinished += run.glob("checkpoints/.*.partial")
    result = command(*job, cwd=tmp_path)
    assert (result.returncode, "damaged" in result.stdout) == (0, False), result.stderr
    assert_same_run(run, unbroken)
    assert left_unfinished, "no kill came in the middle of a save"
    assert [path.name for path in run.glob("checkpoints/*")] == ["step_12"]
    assert {path.name for path in run.glob(".*")} == {".lock", ".upslope"}


@pytest.mark.slow
def test_a_signal_saves_and_a_live_run_keeps_its_folder(job, unbroken, tmp_path):
    run, rarely = tmp_path / "run", [*job, "checkpoint.save_steps=null", "checkpoint.save_epochs=null"]
    for step, send in [
        (1, lambda p: p.send_signal(signal.SIGUSR2)),
        (7, lambda p: signal_all(family(p), signal.SIGTERM)),
    ]:
        process = start(*rarely, SLOWLY, cwd=tmp_path, fresh=True)
        wait_until(lambda: steps_logged(run) >= step or process.poll() is not None)  # noqa: B023
        if step == 1:
            signal_all(family(process), signal.SIGSTOP)
            second = command(*job, cwd=tmp_path)
            signal_all(family(process), signal.SIGCONT)
            assert (second.returncode, f"in use by a live run (process {process.pid}" in second.stderr) == (2, True)
        send(process)
        output = process.communicate()[0]
        assert process.returncode == 75, output
        assert f"after step {steps_logged(run)}. It is saved" in output
        assert [path.name for path in run.glob("checkpoints/*")] == [f"step_{steps_logged(run)}"]
    assert command(*rarely, SLOWLY, cwd=tmp_path).returncode == 0
    assert_same_run(run, unbroken)


@pytest.mark.slow
def test_a_sweep_outlives_its_bad_runs(model_folder, corpus, tmp_path):
    options = [f"model.path={model_folder('qwen3')}", f"data.path={corpus(False)}", "hardware=cpu", "output_dir=sweep"]
    options += [f"checkpoint.output_dir={tmp_path}/saved"]
    result = command("-m", *options, "parallel.tp=3,1", "optimizer.lr=1e30,0.01", cwd=tmp_path)
    assert result.returncode == 1
    assert "3 of the sweep's runs failed" in result.stderr
    rows = list(csv.DictReader((tmp_path / "sweep" / "sweep.csv").read_text().splitlines()))
    assert [(row["parallel.tp"], row["state"]) for row in rows] == [
        *[(tp, "failed") for tp in "331"],
        ("1", "finished"),
    ]
    assert "does not divide" in rows[0]["error"]
    assert "Step 2 has loss" in rows[2]["error"]
    assert (
        float(rows[3]["loss"]) == json.loads((tmp_path / "sweep/3/metrics.jsonl").read_text().splitlines()[-1])["loss"]
    )
    assert (tmp_path / "saved" / "3" / "step_2").exists()

    reordered = command("-m", *options, "parallel.tp=3,1", "optimizer.lr=0.01,1e30", cwd=tmp_path)
    assert (reordered.returncode, "holds another sweep" in reordered.stderr) == (2, True)
