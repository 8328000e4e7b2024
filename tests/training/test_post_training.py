"""DPO against TRL's own loss, and what all post-training tasks share: resuming, mistakes and the rehearsal."""

import json
import math

import pytest
import torch

from conf.errors import UserError
from stages.train import run_stages
from tests.support.jobs import on_ranks, read_metrics, rehearse_here
from tests.support.reference import stock_processor
from tests.support.survival import exported
from tests.support.tiny_models import load_stock
from tests.support.tuning import GRPO, LAYOUTS, PEER, assert_same_update, padded, record_updates, slow
from training.trainer import build_trainer


@pytest.mark.parametrize(
    ("options", "peer"),
    [
        *((layout, {}) for layout in LAYOUTS),
        ("task.loss_type=hinge task.beta=0.7 parallel=cp2", {"loss_type": ["hinge"], "beta": 0.7}),
        ("task.loss_type=ipo data.packing=false task.cache_reference=true", {"loss_type": ["ipo"]}),
        ("task.sft_weight=0.3 hardware.devices=2", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
        slow("parallel=tp2pp2 hardware.devices=8 parallel.sequence_parallel=true task.cache_reference=true", {}),
        slow("parallel=pp2 parallel.virtual_stages=2 parallel.cp=2", {}),
    ],
)
def test_dpo_equals_trls(tuning_plan, policy_folder, tmp_path, options, peer):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))  # here, since the ranks import this file too
    updates = record_updates(tuning_plan(f"task=dpo {options}"))
    rows = datasets.Dataset.from_list([{"prompt": "1", "chosen": "2", "rejected": "3"}])
    config = trl.DPOConfig(str(tmp_path), **PEER, **peer)
    trainer = trl.DPOTrainer(
        load_stock(policy_folder),
        load_stock(policy_folder),
        config,
        train_dataset=rows,
        processing_class=stock_processor(policy_folder),
    )
    assert peer or updates[0]["result"].loss == pytest.approx(math.log(2), abs=1e-7)
    for update in updates:
        trainer.model.train().load_state_dict(update["weights"])
        samples = [sample for side in (0, 1) for batch in update["batches"] for sample in batch.samples[side::2]]
        inputs = {
            "input_ids": padded(sample.ids for sample in samples),
            "attention_mask": padded(sample.ids >= 0 for sample in samples),
            "completion_mask": padded(sample.labelled for sample in samples),
        }
        assert len(samples) == 10
        assert_same_update(update, trainer.model, trainer.compute_loss(trainer.model, inputs))
    names = {"chosen_reward": "chosen", "rejected_reward": "rejected", "margin": "margins", "accuracy": "accuracies"}
    expected = {ours: trainer._metrics["train"][f"rewards/{theirs}"][-1] for ours, theirs in names.items()}
    assert updates[-1]["result"].parts == pytest.approx(expected, abs=1e-4)


def test_label_smoothing_is_its_closed_form(tuning_plan):
    """On one pair, whose margin the metrics give."""
    _, update = record_updates(
        tuning_plan("task=dpo task.label_smoothing=0.2 train.global_batch_size=1 optimizer.lr=0.05")
    )
    margin = update["result"].parts["margin"]
    assert sum(len(batch.samples) for batch in update["batches"]) == 2 and abs(margin) > 0.1
    assert update["result"].loss == pytest.approx(
        0.8 * math.log1p(math.exp(-margin)) + 0.2 * math.log1p(math.exp(margin))
    )


def _train(plan, mesh):
    run_stages(plan, build_trainer(plan, mesh))


def _train_two_steps(plan, mesh):
    trainer = build_trainer(plan, mesh)
    run_stages(plan, trainer, stop_requested=lambda: trainer.position.step == 2)


@pytest.mark.parametrize(
    "options",
    [
        "task=dpo hardware.devices=2 train.precision=bf16",
        "task=dpo task.cache_reference=true peft=lora data.validation_share=0.2",
        f"{GRPO} task.beta=0.1 task.updates=2 peft=qlora data.validation_share=0.2 parallel=pp2",
        "peft=lora peft.dropout=0.1 data.columns.output=chosen parallel=tp2",
        f"{GRPO} task.resample_rounds=1 task.loss_type=gspo",
        "task=kto data.path=UNPAIRED data.validation_share=0.2",
        "task=reward peft=lora hardware.devices=2",
        "task=distill task.teacher=TEACHER task.answers=sampled task.max_new_tokens=4",
    ],
)
def test_a_resumed_run_equals_the_unbroken_one(tuning_plan, tmp_path, options):
    options += " train.max_steps=5 train.global_batch_size=2 checkpoint=default"
    on_ranks(_train, tuning_plan(options, "whole"))
    on_ranks(_train_two_steps, tuning_plan(options, "broken"))
    assert len(read_metrics(tmp_path / "broken")) == 2
    on_ranks(_train, tuning_plan(options, "broken"))
    whole, broken = (
        [
            {key: row[key] for key in row if not key.endswith(("_s", "mfu", "mib"))}
            for row in read_metrics(tmp_path / name)
        ]
        for name in ("whole", "broken")
    )
    assert whole == broken and len(whole) == 5 and all(row["grad_norm"] for row in whole)
    torch.testing.assert_close(exported(tmp_path / "broken"), exported(tmp_path / "whole"), rtol=0, atol=0)


def test_the_reference_is_the_starting_adapter_and_not_the_base(tuning_plan, tmp_path):
    on_ranks(_train, tuning_plan("peft=lora data.columns.output=chosen optimizer.lr=0.05", "sft"))
    first, second = record_updates(tuning_plan(f"task=dpo peft=lora peft.path={tmp_path}/sft/adapter"))
    assert all(weight.any() for weight in first["weights"].values())
    assert first["result"].loss == pytest.approx(math.log(2), abs=1e-7)
    assert second["result"].loss < math.log(2) - 1e-3


def test_a_pair_that_loses_an_answer_is_dropped_whole(tuning_plan, tmp_path):
    rows = [{"prompt": "1", "chosen": "2", "rejected": "3" * length} for length in (2, 99)]
    (tmp_path / "long.json").write_text(json.dumps(rows))
    update, _ = record_updates(tuning_plan(f"task=dpo data.path={tmp_path}/long.json data.long_rows=drop"))
    assert [len(batch.samples) for batch in update["batches"]] == [2]
    assert json.loads((tmp_path / "out/cut_rows.jsonl").read_text())["row"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("task=dpo task.loss_type=sigmod", "Did you mean task.loss_type=sigmoid"),
        ("task=dpo task.beta=0", "task.beta=0 is not valid"),
        ("task=dpo task.loss_type=ipo task.label_smoothing=0.1", "no effect"),
        ("task=dpo peft=lora peft.dropout=0.1", "without dropout"),
        ("task=sft data.columns.answer=null", "Set task=dpo"),
        ("task=grpo", "no room for a prompt"),
        ("task=dpo task.simpo_gamma=1", "no effect"),
        ("task=dpo task.loss_type=orpo task.cache_reference=true", "no effect"),
        ("task=kto", "label|task=dpo"),
        ("task=reward peft=lora peft.dropout=0.1", "without dropout"),
        ("task=reward stages=[train,export,generate] generate.prompts=1", "writes no text"),
        ("task=distill data.columns.output=chosen", "needs a teacher"),
        ("task=distill data.columns.output=chosen task.teacher=/no/where", "task.teacher"),
        ("task=dpo rollout=vllm", "generates nothing"),
        (f"{GRPO} rollout=vllm rollout.python=/no/python", "no interpreter with vLLM"),
        (f"{GRPO} rollout=vllm rollout.url=http://127.0.0.1:1 rollout.tp=2", "rollout.tp"),
        (f"{GRPO} rollout=vllm rollout.devices=3 rollout.tp=2", "rollout.devices"),
        (f"{GRPO} task.rewards=[{{model:TEACHER}}]", "must be a sequence classifier"),
        (f"{GRPO} task.tools=[tests.support.tuning.letters]", "cannot be described"),
        (f"{GRPO} task.max_turns=3", "Add task.tools"),
        (f"{GRPO} task.overlong_buffer=13", "Lower it"),
        (f"{GRPO} task.clip=0.3", "Add task.updates=2"),
        (f"{GRPO} task.rewards=[maths]", "Did you mean task.rewards=math"),
        (f"{GRPO} task.rewards=[exact] data.columns.answer=rejected", "no exact match can come"),
        (f"{GRPO} task.rewards=[length]", "missing a required argument: 'target'"),
        (f"{GRPO} task.rewards=[{{_target_:no.where}}]", "PYTHONPATH"),
        (f"{GRPO} task.rewards=[exact] data.columns.answer=null", 'row 1.*no "answer"'),
    ],
)
def test_mistakes(tuning_plan, options, message):
    with pytest.raises(UserError, match=message):
        tuning_plan(options)


@pytest.mark.parametrize(
    "options",
    [
        "task=grpo peft=qlora task.beta=0.1 task.updates=2 parallel=tp2",
        slow("task=dpo parallel=tp2pp2"),
        slow("task=reward peft=lora parallel=pp2"),
        slow("task=grpo parallel=tp2 parallel.cp=2 parallel.sequence_parallel=true"),
        slow("task=distill task.answers=sampled parallel=tp2"),
        slow("model=qwen3_5_35b_a3b task=grpo peft=qlora parallel=tp2 parallel.ep=2"),
    ],
)
@pytest.mark.slow
def test_a_rehearsal_with_pictures(tmp_path, options):
    log = rehearse_here(tmp_path, *options.split())
    assert "The rehearsal passed" in log and "grad norm" in log and "grad norm 0 " not in log
