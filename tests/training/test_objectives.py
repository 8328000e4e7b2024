"""SimPO, ORPO, KTO, reward models and distillation against TRL's own losses, on the same weights and samples."""

import json

import datasets
import numpy as np
import pytest
import torch
import transformers

from tests.support.jobs import on_ranks, plan_for, read_metrics, run_here, train_and_record
from tests.support.reference import stock_processor
from tests.support.tiny_models import load_stock
from tests.support.tuning import PEER, assert_same_update, padded, record_updates, slow, write_unpaired

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
LAYOUTS = ["parallel=single", "parallel=tp2pp2", slow("parallel.dp=2 parallel.cp=2"), slow("data.packing=false")]
PAIR = datasets.Dataset.from_list([{"prompt": "1", "chosen": "2", "rejected": "3"}])


@pytest.fixture
def trl():
    return pytest.importorskip("trl")


def as_inputs(ids, prefix=""):
    return {f"{prefix}input_ids": padded(ids), f"{prefix}attention_mask": padded(one >= 0 for one in ids)}


def labels_of(samples):
    return padded((one.ids + 100) * one.labelled for one in samples) - 100


def sides(update):
    return [[sample for batch in update["batches"] for sample in batch.samples[side::2]] for side in (0, 1)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["simpo", "orpo"])
def test_a_loss_with_no_reference_equals_trls(trl, tuning_plan, policy_folder, tmp_path, kind, layout):
    from trl.experimental import cpo, orpo

    keys = {"beta": 0.7, "max_length": 64, "remove_unused_columns": False, **PEER}
    if kind == "simpo":
        own = "task.simpo_gamma=0.3 task.label_smoothing=0.1"
        config = cpo.CPOConfig(tmp_path, loss_type="simpo", cpo_alpha=0, simpo_gamma=0.3, label_smoothing=0.1, **keys)
    else:
        own, config = "", orpo.ORPOConfig(tmp_path, **keys)
    stock, tokenizer = load_stock(policy_folder), stock_processor(policy_folder)
    peer = cpo.CPOTrainer if kind == "simpo" else orpo.ORPOTrainer
    trainer = peer(stock, config, train_dataset=PAIR, processing_class=tokenizer)
    job = tuning_plan(f"task=dpo task.loss_type={kind} task.beta=0.7 {own} {layout}")
    assert not job.task.keeps_reference
    for update in record_updates(job):
        stock.train().load_state_dict(update["weights"])
        (chosen, rejected), inputs = sides(update), {}
        starts = [other.labelled.argmax() for other in rejected]
        for name, samples in (("chosen_", chosen), ("rejected_", rejected)):
            ends = [np.flatnonzero(one.ids == tokenizer.eos_token_id)[-1] for one in samples]
            places = [np.arange(len(one.ids)) for one in samples]
            masks = [(start <= own) & (own <= end) for own, start, end in zip(places, starts, ends, strict=True)]
            inputs |= as_inputs([one.ids for one in samples], name)
            inputs[f"{name}labels"] = torch.where(padded(masks) > 0, inputs[f"{name}input_ids"], -100)
        loss, metrics = trainer.get_batch_loss_metrics(stock, inputs)
        assert len(chosen) == 5
        assert_same_update(update, stock, loss)
        assert update["result"].parts["margin"] == pytest.approx(metrics["rewards/margins"], abs=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kto_equals_trls(trl, tuning_plan, policy_folder, tmp_path, layout):
    config = trl.KTOConfig(tmp_path, beta=0.3, desirable_weight=1.5, undesirable_weight=0.8, **PEER)
    rows = datasets.Dataset.from_list([{"prompt": "1", "completion": "2", "label": n > 0} for n in range(2)])
    stock, tokenizer = load_stock(policy_folder), stock_processor(policy_folder)
    trainer = trl.KTOTrainer(stock, load_stock(policy_folder), config, train_dataset=rows, processing_class=tokenizer)
    options = "task.beta=0.3 task.desirable_weight=1.5 task.undesirable_weight=0.8 data.shuffle=false"
    for update in record_updates(tuning_plan(f"task=kto data.path=UNPAIRED {options} {layout}")):
        stock.train().load_state_dict(update["weights"])
        found = {row.key: one for b in update["batches"] for row, one in zip(b.rows, b.samples, strict=True)}
        samples = [found[number] for number in range(5)]
        mixed = [
            one.cut_at(start).followed_by(
                other.ids[other.labelled.argmax() :], other.labelled[other.labelled.argmax() :]
            )
            for one, other in zip(samples, samples[-1:] + samples[:-1], strict=True)
            for start in [one.labelled.argmax()]
        ]
        inputs = {"label": torch.arange(5) % 2 == 0}
        for name, own in (("", samples), ("KL_", mixed)):
            inputs |= as_inputs([one.ids for one in own], name)
            inputs[f"{name}completion_mask"] = padded(one.labelled for one in own)
        assert_same_update(update, stock, trainer.compute_loss(stock, inputs))
    parts, theirs = update["result"].parts, trainer._metrics["train"]
    assert parts["kl"] == pytest.approx(theirs["kl"][-1], abs=1e-4) and parts["kl"] > 0
    assert parts["chosen_reward"] == pytest.approx(theirs["rewards/chosen"][-1], abs=1e-4)
    assert parts["rejected_reward"] == pytest.approx(theirs["rewards/rejected"][-1], abs=1e-4)


def test_a_dry_run_takes_a_teachers_architecture_from_its_preset(tmp_path):
    options = "model=qwen3_8b task=distill task.teacher=Qwen/Qwen3-32B hardware=ascend dry_run=true"
    teacher, _ = plan_for(tmp_path, *options.split()).companions["task.teacher"]
    assert teacher.text_config.num_hidden_layers == 64


def test_ktos_rewards_are_means_over_their_own_rows_in_any_order(tuning_plan, tmp_path):
    rows, found = json.loads(write_unpaired(tmp_path).read_text()), []
    for name, order in (("mixed", rows), ("sorted", sorted(rows, key=lambda row: row["label"]))):
        (tmp_path / f"{name}.json").write_text(json.dumps([row | {"prompt": f"{row['prompt']}?"} for row in order]))
        options = f"task=kto data.path=UNPAIRED train.global_batch_size=2 data.validation_path={tmp_path}/{name}.json"
        on_ranks(train_and_record, tuning_plan(options, name))
        found.append(
            [read_metrics(tmp_path / name)[-1][f"validation_{side}_reward"] for side in ("chosen", "rejected")]
        )
    assert found[0] == pytest.approx(found[1], abs=1e-5) and all(found[0])


def load_classifier(folder, **options):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_reward_model_equals_trls(trl, tuning_plan, policy_folder, tmp_path, layout):
    tokenizer = stock_processor(policy_folder)
    stock = load_classifier(policy_folder, num_labels=1, pad_token_id=tokenizer.pad_token_id)
    config = trl.RewardConfig(tmp_path, center_rewards_coefficient=0.2, **PEER)
    trainer = trl.RewardTrainer(stock, config, train_dataset=PAIR, processing_class=tokenizer)
    for update in record_updates(tuning_plan(f"task=reward task.center_rewards_coefficient=0.2 {layout}")):
        stock.train().load_state_dict(update["weights"])
        inputs = as_inputs([sample.ids[:-1] for side in sides(update) for sample in side])
        inputs["input_ids"][inputs["attention_mask"] == 0] = stock.config.pad_token_id
        assert_same_update(update, stock, trainer.compute_loss(stock, inputs))


@pytest.mark.parametrize("options", ["", slow("peft=lora")])
def test_the_demos_reward_model_ranks_unseen_pairs_as_a_stock_classifier(tmp_path, options):
    from data.demo import ROWS, pair_row

    run_here("task=reward", "data.workers=0", "train.max_steps=120", *options.split(), f"output_dir={tmp_path}")
    model, tokenizer = load_classifier(tmp_path / "hf"), transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    margins = []
    for row in (pair_row(ROWS + number, "words") for number in range(20)):
        question = {"role": "user", "content": f"{row['instruction']}\n{row['input']}"}
        chats = [[question, {"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")]
        chosen, rejected = model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits
        margins.append((chosen - rejected).item())
    assert np.mean(np.array(margins) > 0) >= 0.9
    assert np.mean(margins) == pytest.approx(read_metrics(tmp_path)[-1]["margin"], rel=0.5)


@pytest.mark.parametrize(
    ("beta", "options"),
    [
        (0, "data.columns.output=chosen"),
        (1, "task.answers=sampled task.max_new_tokens=6"),
        (0.3, "data.columns.output=chosen parallel=tp2pp2"),
        (0.3, "task.answers=sampled task.max_new_tokens=6 parallel=tp2pp2"),
        slow(1, "data.columns.output=chosen parallel.dp=2 parallel.cp=2"),
    ],
)
def test_distillation_equals_trls(trl, tuning_plan, policy_folder, model_folder, beta, options):
    from trl.experimental.gkd import GKDTrainer

    stock, teacher = load_stock(policy_folder), load_stock(model_folder("llama_tied"))
    job = tuning_plan(f"task=distill task.teacher=TEACHER task.beta={beta} task.temperature=0.8 {options}")
    for update in record_updates(job):
        stock.train().load_state_dict(update["weights"])
        samples = [sample for batch in update["batches"] for sample in batch.samples]
        inputs = as_inputs([sample.ids for sample in samples])
        own, taught = stock(**inputs).logits[:, :-1], teacher(**inputs).logits[:, :-1].detach()
        assert len(samples) == 5
        assert_same_update(
            update, stock, GKDTrainer.generalized_jsd_loss(own, taught, labels_of(samples)[:, 1:], beta, 0.8)
        )
