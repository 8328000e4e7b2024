"""GRPO's losses against TRL's on the same weights and samples, and its rewards, resampling and tools."""

import json

import psutil
import pytest
import torch
import transformers

from conf.errors import UserError
from tests.support.grpo import SCRIPT, TrlGrpo, in_order, read_completions, standardised
from tests.support.jobs import on_ranks, plan_for, read_metrics, train_and_record
from tests.support.tiny_models import load_stock
from tests.support.tuning import GRPO, LAYOUTS, assert_same_update, record_updates, slow

CLIPPED = "task.clip=0.1 task.clip_high=0.15"
VARIANTS = [
    (f"task.loss_type=grpo {CLIPPED}", {"loss_type": "grpo"}),
    (f"task.loss_type=dr_grpo {CLIPPED}", {"loss_type": "dr_grpo"}),
    (f"task.loss_type=gspo {CLIPPED}", {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
    ("task.loss_type=cispo task.clip_high=0.15", {"loss_type": "cispo", "epsilon_high": 1.15}),
    (f"task.mask_truncated_completions=true task.overlong_buffer=8 {CLIPPED}", {}),
]


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        *((f"{CLIPPED} {layout}", {}) for layout in LAYOUTS),
        *VARIANTS,
        *(slow(f"{options} parallel=tp2pp2", keys) for options, keys in VARIANTS),
    ],
)
def test_grpo_equals_trls(tuning_plan, policy_folder, tmp_path, options, keys):
    pytest.importorskip("trl")
    job = tuning_plan(f"{GRPO} task.updates=2 task.beta=0.3 task.temperature=0.6 {options}")
    keys = {"temperature": 0.6, "epsilon": 0.1, "epsilon_high": 0.15, "max_completion_length": 12} | keys
    peer, reference = TrlGrpo(policy_folder, tmp_path, beta=0.3, **keys), load_stock(policy_folder)
    for index, update in enumerate(record_updates(job)):
        peer.policy.train().load_state_dict(update["weights"])
        samples = in_order(update)
        answers = [sample.ids[sample.labelled].tolist() for sample in samples]
        ends = [[token == 2 or 100 <= token < 135 for token in answer] for answer in answers]
        assert all(not any(end[:-1]) and (end[-1] or len(end) == 12) for end in ends) and len(set(map(len, ends))) > 2
        texts = [peer.tokenizer.decode(one[: len(one) - end[-1]]) for one, end in zip(answers, ends, strict=True)]
        rewards = 2.0 * torch.tensor([sum(map(str.isalpha, text)) for text in texts]).view(5, 3)
        if "overlong" in options:
            rewards += torch.tensor([min(4 - len(answer), 0) / 8 for answer in answers]).view(5, 3)
        inputs = peer.inputs(samples, rewards - rewards.mean(1, True) if "dr_" in options else standardised(rewards))
        if "truncated" in options:
            inputs["tool_mask"] *= torch.tensor([end[-1] for end in ends])[:, None]
            assert 0 < inputs["tool_mask"].sum() < inputs["num_items_in_batch"]
            inputs["num_items_in_batch"] = inputs["tool_mask"].sum()
        if index % 2 == 0:
            sampled = peer.log_probs(peer.policy, inputs)
        inputs |= {"old_per_token_logps": sampled, "ref_per_token_logps": peer.log_probs(reference, inputs)}
        assert_same_update(update, peer.policy, peer.loss(inputs))
        parts, theirs = update["result"].parts, peer.trainer._metrics["train"]
        assert parts["reward"] == pytest.approx(rewards.mean().item())
        if options.startswith(CLIPPED):
            for name, other in (("kl", "kl"), ("entropy", "entropy"), ("clip_share", "clip_ratio/region_mean")):
                assert parts[name] == pytest.approx(theirs[other][-1], rel=1e-5, abs=1e-5)
    assert parts["clip_share"] > 0
    assert [row["step"] for row in read_metrics(job.settings.output_dir)] == [1, 2]
    group = [row for row in read_completions(job.settings.output_dir) if row["step"] == 2]
    assert sorted(row["completion"] for row in group) == sorted(texts[:3])
    assert [row["reward"] for row in group] == pytest.approx(sorted(rewards[0].tolist(), reverse=True))
    assert all(row["answer"] == "1" and "letters" in row["rewards"] for row in group)


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3", "llava"])
def test_a_groups_picture_is_read_once_and_trains_as_in_the_stock_model(model_folder, corpus, tmp_path, name):
    options = [f"model.path={model_folder(name)}", f"data.path={corpus(True)}", "train.global_batch_size=6"]
    job = plan_for(tmp_path, *GRPO.split(), *options, "train.max_steps=1", "data.shuffle=false")
    (update,), stock, encoder = record_updates(job), load_stock(model_folder(name)), job.model.encoder()
    assert any(
        len(batch.feature_rows) > len(batch.feature_rows.unique()) for batch in update["batches"] if batch.pixels
    )
    total, labels = 0, sum(len(batch.targets) for batch in update["batches"])
    for batch in update["batches"]:
        for sample, advantages in zip(batch.samples, batch.notes["advantages"].split(batch.label_counts), strict=True):
            ids, images = torch.from_numpy(sample.ids)[None], [one for _, one in sample.pictures]
            logits = stock(ids, **encoder.images.stock_inputs(images, ids) if images else {}).logits[0, :-1]
            log_probs = logits.log_softmax(1).gather(1, ids[0, 1:, None])[sample.labelled[1:], 0]
            total = total - ((log_probs - log_probs.detach()).exp() * advantages).sum() / labels
    assert_same_update(update, stock, total)


def write_rows(folder, rows):
    (folder / "rows.json").write_text(json.dumps(rows))
    return f"data.path={folder / 'rows.json'} data.shuffle=false"


@pytest.mark.parametrize("layout", ["parallel=single", "hardware.devices=2"])
def test_resampling_replaces_the_groups_that_teach_nothing(tuning_plan, policy_folder, tmp_path, layout):
    data = write_rows(tmp_path, [{"prompt": str(number)} for number in range(40)])
    options = "task.rewards=[{_target_:tests.support.grpo.only_for_even_prompts}] task.resample_rounds=3"
    job = tuning_plan(f"{GRPO} {options} {data} task.group_size=6 train.global_batch_size=4 {layout}")
    tokenizer, seen = transformers.AutoTokenizer.from_pretrained(policy_folder), []
    for update in record_updates(job):
        prompts = [tokenizer.decode(sample.ids[~sample.labelled]) for sample in in_order(update)[::6]]
        seen.append([int("".join(filter(str.isdigit, prompt))) for prompt in prompts])
        assert update["result"].parts["flat_share"] == 0.5
    assert seen == [[0, 2, 4, 6], [8, 10, 12, 14]]


def test_a_reward_that_fails_on_one_rank_ends_the_run_after_a_save(tuning_plan, tmp_path):
    data = write_rows(tmp_path, [{"prompt": str(number)} for number in range(10)])
    options = f"task.rewards=[{{_target_:tests.support.grpo.fails_on_7}}] {data} hardware.devices=2 checkpoint=default"
    with pytest.raises(UserError, match=r"row 8.*ZeroDivisionError.*saved after step 1"):
        on_ranks(train_and_record, tuning_plan(f"{GRPO} {options}"))
    assert (tmp_path / "out/checkpoints/step_1").exists()


def test_verls_rows_and_reward_function_and_reward_on_validation_prompts(tuning_plan, tmp_path):
    row = {"data_source": "digits", "reward_model": {"style": "rule", "ground_truth": "7"}, "extra_info": {"index": 50}}
    data = write_rows(tmp_path, [row | {"prompt": [{"role": "user", "content": str(n)}]} for n in range(10)])
    reward = "task.rewards=[{_target_:tests.support.grpo.compute_score,bonus:100}]"
    on_ranks(train_and_record, tuning_plan(f"{GRPO} {reward} {data} data.validation_share=0.3"))
    shown = read_completions(tmp_path / "out")
    assert len(shown) == 6 and all(one["reward"] == 150 + len(one["completion"]) for one in shown)
    assert 150 < read_metrics(tmp_path / "out")[-1]["validation_reward"] < 250


@pytest.mark.parametrize("layout", ["parallel=single", slow("parallel=tp2pp2 hardware.devices=8")])
def test_a_reward_model_gives_the_stock_classifiers_scores(tuning_plan, tmp_path, layout):
    on_ranks(train_and_record, tuning_plan("task=reward", "judge"))
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(folder := tmp_path / "judge/hf")
    tokenizer, data = transformers.AutoTokenizer.from_pretrained(folder), write_rows(tmp_path, [{"prompt": "12"}] * 5)
    on_ranks(train_and_record, tuning_plan(f"{GRPO} task.rewards=[{{model:{folder},weight:2}}] {data} {layout}"))
    shown = [one for one in read_completions(tmp_path / "out") if "<" not in one["completion"]]
    assert len(shown) > 2
    for one in shown:
        chat = [{"role": "user", "content": "12"}, {"role": "assistant", "content": one["completion"]}]
        score = judge(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
        assert one["reward"] == pytest.approx(2 * score, abs=1e-4)


@pytest.mark.xdist_group("tools")  # each looks for a process that the other also starts
@pytest.mark.parametrize("layout", ["parallel=single", slow("parallel=tp2pp2")])
def test_tools_answer_as_the_template_writes_it_and_their_results_are_masked(
    tuning_plan, policy_folder, tmp_path, layout
):
    options = "task.tools=[tests.support.tools.add,tests.support.tools.misbehave] task.max_turns=3 task.tool_seconds=2"
    options += " task.sampler=tests.support.grpo.scripted task.rewards=[{_target_:tests.support.grpo.text_length}]"
    options += " task.group_size=5 task.max_new_tokens=700 data.max_length=2000 train.global_batch_size=1"
    (update,) = record_updates(tuning_plan(f"{GRPO} {options} train.max_steps=1 {layout}"))
    tokenizer, samples = transformers.AutoTokenizer.from_pretrained(policy_folder), in_order(update)
    for sample, turns in zip(samples, SCRIPT, strict=True):
        assert tokenizer.decode(sample.ids[sample.labelled]) == "".join(f"{turn}<|im_end|>" for turn in turns)
    texts = [tokenizer.decode(sample.ids) for sample in samples]
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": SCRIPT[1][0]}]
    chat += [{"role": "user", "content": "<tool_response>\n3\n</tool_response>"}, {"role": "assistant", "content": "3"}]
    assert texts[1].endswith(tokenizer.apply_chat_template(chat, tokenize=False).partition("?")[2].rstrip())
    assert '"name": "misbehave"' in texts[0] and "this is no result" not in texts[1]
    assert "Error: TypeError" in texts[2] and "there is no tool subtract" in texts[2]
    assert texts[3].count("gave no result within 2 seconds") == 2 and "cannot be read" in texts[3]
    assert (samples[4].ids == 2).sum() == (samples[0].ids == 2).sum() + 4  # a result cannot end its turn
    assert not [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == ["sleep", "599.5"]]
    parts = update["result"].parts
    assert (parts["tool_calls"], parts["cut_share"]) == pytest.approx((9 / 5, 1 / 5))

    shown = {one["completion"]: one["reward"] for one in read_completions(tmp_path / "out")}
    rewards = torch.tensor(
        [
            [
                next(shown[end] for end in shown if text.endswith(f"{end}<|im_end|>") or text.endswith(end))
                for text in texts
            ]
        ]
    )
    peer = TrlGrpo(policy_folder, tmp_path)
    assert_same_update(update, peer.policy, peer.loss(peer.inputs(samples, standardised(rewards))))
