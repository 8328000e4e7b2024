"""Jobs on a real two-node Slurm."""

import csv
import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.jobs import ROOT, command, install_wheel, offline_environment
from tests.support.slurm import wait_until
from tests.support.survival import SLOWLY, assert_same_run, job_options, start, steps_logged

pytestmark = pytest.mark.xdist_group("slurm")  # one cluster, and one local run to compare with
TWO_BY_TWO = ["cluster=slurm", "cluster.nodes=2", "hardware.devices=2", "cluster.gres=npu:2", "parallel=tp2pp2"]
FAILS = "task._target_=tests.support.tasks.FailsOnRank1"
STOCK = ["-m", "hydra/launcher=submitit_slurm", "hydra.launcher.nodes=2", "hydra.launcher.tasks_per_node=1"]


@pytest.fixture(scope="module")
def job(model_folder, corpus):
    return [*job_options(model_folder("qwen3_vl_tied"), corpus(True)), "data.workers=1"]


@pytest.fixture(scope="module")
def local_run(cluster, job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    assert command(*job, "parallel=tp2pp2", "output_dir=run", cwd=folder, env=cluster.env).returncode == 0
    return folder / "run"


def job_ids(text):
    return re.findall(r"Submitted job (\d+)", text)


def test_a_job_runs_what_was_submitted_and_matches_the_local_run(cluster, job, local_run, tmp_path):
    run = tmp_path / 'it\'s a "run" $(touch owned) `touch owned` #1'
    (tmp_path / "mine.py").write_text("from helper import cosine\n")
    (tmp_path / "helper.py").write_text("from training.schedules import cosine\n")
    options = [*TWO_BY_TWO, f"output_dir={run}", "scheduler._target_=mine.cosine", "cluster.options.hold=true"]
    options += ["hardware.env.HF_TOKEN=hunter2", "cluster.options.comment='a b; $(touch owned)'"]
    env = cluster.env | {"PYTHONPATH": str(tmp_path)}
    result = command(*job, *options, "cluster.setup=['echo ready > setup.txt']", cwd=tmp_path, env=env, fresh=True)
    assert result.returncode == 0, result.stderr
    (job_id,) = job_ids(result.stdout)

    second = command(*job, *options, cwd=tmp_path, env=env)
    assert (second.returncode, f"in use by job {job_id} (PENDING)" in second.stderr) == (2, True)
    (tmp_path / "helper.py").write_text("raise SystemExit('edited in the queue')")
    (tmp_path / "dispatch.py").write_text("raise SystemExit('the working folder was imported')")
    cluster.ask("scontrol", "release", job_id)
    ended = cluster.ended(job_id)
    log = result.stdout.rpartition("Its log is ")[2].strip()
    assert ended["JobState"] == "COMPLETED", open(log).read()  # noqa: PTH123, SIM115
    assert (ended["NumNodes"], ended["NumTasks"], ended["TresPerNode"]) == ("2", "4", "gres:npu:2")
    assert_same_run(run, local_run)
    assert (tmp_path / "setup.txt").read_text() == "ready\n"
    assert not list(tmp_path.rglob("owned"))
    assert not [path for path in run.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.slow
def test_a_signalled_and_a_pre_empted_job_carry_on(cluster, job, local_run, tmp_path):
    run, options = tmp_path / "run", [*TWO_BY_TWO, SLOWLY, "checkpoint.resume=never", "checkpoint.save_epochs=null"]
    process = start(*job, *options, "output_dir=run", "cluster.wait=true", cwd=tmp_path, env=cluster.env)
    wait_until(lambda: steps_logged(run) >= 2 or process.poll() is not None)
    job_id = json.loads((run / "status.json").read_text())["job"]
    cluster.ask("scancel", "--signal=USR2", job_id)
    wait_until(lambda: steps_logged(run) >= 7 or process.poll() is not None)
    cluster.ask("scontrol", "requeue", job_id)  # as pre-emption does, with SIGTERM
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    assert cluster.job(job_id)["Restarts"] == "2"
    assert re.findall(r"^step (\d+)/", output, re.MULTILINE) == [str(step) for step in range(1, 13)]
    assert_same_run(run, local_run)


@pytest.mark.slow
def test_a_failure_on_rank_1_fails_the_job(cluster, job, tmp_path):
    options = ["cluster=slurm", "cluster.nodes=2", "cluster.wait=true", FAILS]
    result = command(*job, *options, cwd=tmp_path, env=cluster.env)
    assert result.returncode == 1
    assert re.search(r"(?s)ended as FAILED. Rank 1 failed.*Traceback.*ValueError: the first cause", result.stderr)
    ended = cluster.job(*job_ids(result.stdout))
    assert (ended["JobState"], ended["ExitCode"] != "0:0") == ("FAILED", True)


@pytest.mark.slow
def test_a_refusal_and_a_failing_setup_line_are_shown(cluster, job, tmp_path):
    refused = command(*job, "cluster=slurm", "cluster.gres=gpu:1", cwd=tmp_path, env=cluster.env)
    assert (refused.returncode, "Invalid generic resource" in refused.stderr) == (2, True)
    options = ["cluster=slurm", "cluster.wait=true", "cluster.setup=['source /no/set_env.sh']"]
    failed = command(*job, *options, cwd=tmp_path, env=cluster.env)
    assert (failed.returncode, "/no/set_env.sh: No such file" in failed.stdout) == (1, True)


@pytest.mark.slow
def test_a_sweep_gives_each_run_its_own_shape(cluster, job, tmp_path):
    options = ["cluster=slurm", "cluster.wait=true", "hardware.devices=2", "train.max_steps=2", "output_dir=sweep"]
    result = command("-m", *job, *options, "parallel=tp2,tp2pp2", cwd=tmp_path, env=cluster.env)
    assert result.returncode == 0, result.stderr
    shapes = [(ended["NumNodes"], ended["NumTasks"]) for ended in map(cluster.job, job_ids(result.stdout))]
    assert shapes == [("1", "2"), ("2", "4")]
    rows = csv.DictReader((tmp_path / "sweep" / "sweep.csv").read_text().splitlines())
    assert [(row["parallel"], row["state"], row["step"]) for row in rows] == [
        ("tp2", "finished", "2"),
        ("tp2pp2", "finished", "2"),
    ]


@pytest.mark.slow
def test_hydras_own_launcher_runs_a_sweep_and_does_not_hide_rank_1(cluster, job, tmp_path):
    tasks = "task._target_=training.tasks.SupervisedFineTuning," + FAILS.partition("=")[2]
    result = command(*STOCK, *job, tasks, "parallel=pp2", "train.max_steps=2", cwd=tmp_path, env=cluster.env)
    assert result.returncode == 1
    assert re.search(r"(?s)Rank 1 failed.*ValueError: the first cause", result.stderr)
    (sweep,) = tmp_path.glob("outputs/*/*")
    rows = csv.DictReader((sweep / "sweep.csv").read_text().splitlines())
    assert [(row["state"], row["step"]) for row in rows] == [("finished", "2"), ("failed", "")]
    array = next(sweep.glob(".submitit/*_1")).name
    assert cluster.ended(array)["JobState"] == "FAILED"


@pytest.mark.slow
def test_tasks_that_srun_starts_join_in_one_folder(cluster, job, local_run, tmp_path):
    srun = [shutil.which("srun"), "--nodes=2", "--ntasks-per-node=2", sys.executable, ROOT / "train.py"]
    env = offline_environment(tmp_path) | cluster.env
    result = subprocess.run([*srun, *job, "parallel=tp2pp2"], cwd=tmp_path, env=env, capture_output=True, timeout=600)
    assert result.returncode == 0, result.stderr
    (run,) = tmp_path.glob("outputs/*")
    assert_same_run(run, local_run)


@pytest.mark.slow
def test_the_wheel_submits_a_users_own_experiment_and_evaluates_it(cluster, tmp_path):
    (tmp_path / "own/experiment").mkdir(parents=True)
    (tmp_path / "own/mine.py").write_text("def long_words(attempt):\n    return len(attempt.text)\n")
    recipe = "# @package _global_\ndefaults: [{override /task: grpo}]\ntask: {rewards: [{_target_: mine.long_words}]}\n"
    (tmp_path / "own/experiment/wordy.yaml").write_text(recipe)
    options = ["experiment=wordy", "train.max_steps=2", "stages=[train,export,evaluate,generate]", "output_dir=run"]
    options += ["cluster=slurm", "cluster.nodes=2", "cluster.wait=true", "--config-dir", "own"]
    program, env = install_wheel(tmp_path)
    result = subprocess.run(
        [program, *options],
        cwd=tmp_path,
        env=env | cluster.env | {"PYTHONPATH": env["PYTHONPATH"]},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tmp_path / "run/report.html").read_text()
    assert all(
        text in report for text in ("Reward long words", "needle_en_1", "Generations", "upslope experiment=wordy")
    )
    result = command("stages=[generate]", "generate.prompts=again", *options[3:7], cwd=tmp_path, env=cluster.env)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "again" in (tmp_path / "run/generations.jsonl").read_text()
