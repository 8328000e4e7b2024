"""A user's own task gets all that a shipped one has, with no change to the source."""

import json

import pytest

from conf.errors import UserError
from conf.settings import compose_settings
from conf.tasks import spec_of
from launchers import slurm
from stages.checks import check_settings
from tests.support import tasks
from tests.support.docs import blocks
from tests.support.folders import STORED, TINY
from tests.support.jobs import command, plan_for, read_metrics, rehearse_here, run_here
from tests.support.survival import repeatable_metrics
from training.tasks import Pretraining

DPO, GRPO = ([f"task={name.lower()}", f"task._target_=tests.support.tasks.Bare{name}"] for name in ("Dpo", "Grpo"))
PAIRS = f"data.path={STORED}/tasks/pairs.jsonl"
UNPAIRED = ["task._target_=tests.support.unpaired.Unpaired", "task._config_=tests.support.unpaired.UnpairedConfig"]
UNPAIRED += ["+task.beta=0.5"]


@pytest.mark.parametrize("task", [DPO, GRPO, UNPAIRED])
@pytest.mark.parametrize(("peft", "lr"), [("none", 1e-6), ("lora", 1e-5)])
def test_it_has_its_parents_rate(task, peft, lr):
    assert compose_settings("model.path=a/b", f"peft={peft}", *task).optimizer.lr == lr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([*DPO, "task.beta=0"], "task.beta=0 is not valid"),
        ([*DPO, "peft=lora", "peft.dropout=0.1"], "without dropout"),
        ([*GRPO, "task.rewards=[maths]"], "Did you mean task.rewards=math"),
        ([*GRPO, "task.clip=0.3"], "Add task.updates=2"),
        ([*UNPAIRED, "task.beta=11"], "too large"),
        ([*UNPAIRED, "task.beta=x"], "task.beta=x is not valid"),
    ],
)
def test_its_keys_are_checked_before_torch_is_needed(options, message):
    with pytest.raises(UserError, match=message):
        check_settings(compose_settings(*options))


@pytest.mark.parametrize("task", [DPO, UNPAIRED])
def test_a_key_that_it_does_not_take_is_named(tmp_path, task):
    with pytest.raises(UserError, match=r"Unknown key task\.betta\. Did you mean task\.beta"):
        plan_for(tmp_path, *TINY, PAIRS, *task, "+task.betta=1")


def test_a_slurm_job_takes_its_rewards_along(tmp_path, monkeypatch):
    class Copied(Exception):
        pass

    def freeze_code(folder, targets):
        raise Copied(" ".join(targets))

    monkeypatch.setattr(slurm, "freeze_code", freeze_code)
    settings = compose_settings(*GRPO, "cluster=slurm", "task.rewards=[{_target_:mine.polite}]", "task.sampler=its.own")
    with pytest.raises(Copied, match=r"tasks\.BareGrpo.*its\.own mine\.polite"):
        settings.cluster.bind()().submit(slurm.Request("cpu", None, tmp_path), settings, None)


def test_a_subclass_of_grpo_rehearses_with_a_gradient(tmp_path):
    log = rehearse_here(tmp_path, *TINY, PAIRS, *GRPO, "task.rewards=[exact]", "task.max_new_tokens=8")
    assert "The rehearsal passed" in log and "grad norm" in log and "grad norm 0 " not in log


def test_prepared_tokens_go_only_to_a_task_that_keeps_its_samples():
    found = [spec_of(one).uses_prepared_tokens for one in (tasks.Slow(), Pretraining(True), tasks.ReadsText())]
    assert found == [True, True, False]


def test_validation_takes_its_batches_from_the_task(tmp_path):
    task = "task._target_=tests.support.tasks.CountsItsSteps"
    run_here(*TINY, task, "train.max_steps=1", "data.validation_share=0.3", "stages=[train]", f"output_dir={tmp_path}")
    assert read_metrics(tmp_path)[0]["validation_rows"] == 2


def test_a_metric_that_the_loss_does_not_return_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"returns 0 sum.*\['nll'\]"):
        run_here(*TINY, "task._target_=tests.support.tasks.ForgetsItsMetric", f"output_dir={tmp_path}")


@pytest.fixture
def unpaired(model_folder, tmp_path):
    rows = [{"prompt": str(n), "answer": "77" if n % 2 else "33", "good": bool(n % 2)} for n in range(12)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    return [
        *TINY,
        *UNPAIRED,
        f"data.path={tmp_path}/rows.json",
        "data.validation_share=0.25",
        f"model.path={model_folder('qwen3')}",
        "parallel=pp2",
    ]


def test_a_new_task_trains_validates_and_resumes(unpaired, tmp_path):
    options = [*unpaired, "train.max_steps=6", "checkpoint.save_steps=3"]
    run_here(*options, f"output_dir={tmp_path}/whole")
    first, *_, last = read_metrics(tmp_path / "whole")
    assert first["loss"] == pytest.approx(0.5) and last["validation_loss"] < 0.4 and last["validation_agreement"] == 1
    resume = f"checkpoint.resume={tmp_path}/whole/checkpoints/step_3"
    run_here(*options, resume, f"output_dir={tmp_path}/resumed")
    assert repeatable_metrics(tmp_path / "resumed") == repeatable_metrics(tmp_path / "whole")
    with pytest.raises(UserError, match=r"task\.beta was 0\.5, and is 0\.2"):
        run_here(*options, resume, "task.beta=0.2", f"output_dir={tmp_path}/other")


def test_a_reference_that_the_spec_does_not_keep_is_refused(unpaired, tmp_path):
    task = "task._target_=tests.support.tasks.ForgetsItsReference"
    with pytest.raises(UserError, match="keeps_reference=True"):
        run_here(*unpaired, task, "parallel=single", f"output_dir={tmp_path}/run")


def test_the_architecture_pages_task_runs_as_it_is_written(tmp_path):
    (tmp_path / "mine/task").mkdir(parents=True)
    for name, language in (("focal.py", "python"), ("task/focal.yaml", "yaml")):
        (tmp_path / "mine" / name).write_text(*blocks("docs/architecture.md", language))
    options = "task=focal", "train.max_steps=1", "stages=[train]", "output_dir=run"
    result = command(*TINY, *options, "--config-dir", "mine", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (row,) = read_metrics(tmp_path / "run")
    assert 0.9 * row["nll"] < row["loss"] < row["nll"]  # a random model is sure of nothing


def test_a_new_task_rehearses(unpaired, tmp_path):
    log = rehearse_here(tmp_path / "run", *unpaired, "train.max_steps=3")
    assert log.count("gradients equal the stock model's") == 3 and "grad norm 0 " not in log
