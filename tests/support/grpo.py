"""TRL's GRPO loss on a recorded update, and the rewards and the sampler of GRPO's tests."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from models.tokenizer import write_builtin_tokenizer
from tests.support.reference import stock_processor
from tests.support.tiny_models import load_stock
from tests.support.tuning import PEER, padded
from training.sampling import Completion


class TrlGrpo:
    def __init__(self, folder, output, beta=0.0, **keys):
        trl, datasets = map(pytest.importorskip, ("trl", "datasets"))  # here, since the ranks import this file too
        self.policy, self.tokenizer = load_stock(folder), stock_processor(folder)
        config, rows = trl.GRPOConfig(str(output), **PEER, **keys), datasets.Dataset.from_list([{"prompt": "1"}])
        self.trainer = trl.GRPOTrainer(
            self.policy, [lambda **_: []], config, train_dataset=rows, processing_class=self.tokenizer
        )
        self.trainer.current_gradient_accumulation_steps, self.trainer.beta = 1, beta  # a test brings the reference

    def inputs(self, samples, advantages):
        starts = [int(sample.labelled.argmax()) for sample in samples]
        prompts = [sample.ids[:start] for sample, start in zip(samples, starts, strict=True)]
        written = [sample.labelled[start:] for sample, start in zip(samples, starts, strict=True)]
        return {
            "prompt_ids": padded(prompts, "left"),
            "prompt_mask": padded((prompt >= 0 for prompt in prompts), "left"),
            "completion_ids": padded(sample.ids[start:] for sample, start in zip(samples, starts, strict=True)),
            "completion_mask": padded([1] * len(one) for one in written),
            "tool_mask": padded(written),
            "advantages": advantages.flatten(),
            "num_items_in_batch": padded(written).sum(),
        }

    def log_probs(self, stock, inputs):
        ids, mask = (torch.cat([inputs[f"prompt_{key}"], inputs[f"completion_{key}"]], 1) for key in ("ids", "mask"))
        width = inputs["completion_ids"].shape[1]
        logits = stock(ids, attention_mask=mask).logits[:, -width - 1 : -1].detach() / self.trainer.temperature
        return logits.log_softmax(-1).gather(2, inputs["completion_ids"][..., None])[..., 0]

    def loss(self, inputs):
        return self.trainer.compute_loss(self.policy, inputs)


def in_order(update):
    found = (pair for batch in update["batches"] for pair in zip(batch.rows, batch.samples, strict=True))
    return [sample for _, sample in sorted(found, key=lambda pair: pair[0])]


def standardised(rewards):
    return (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)


def read_completions(folder):
    return [json.loads(line) for line in (folder / "completions.jsonl").read_text().splitlines()]


def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    """As verl calls it."""
    assert (data_source, ground_truth) == ("digits", "7")
    return {"score": len(solution_str) + extra_info["index"] + bonus}


def only_for_even_prompts(attempt):
    return attempt.tokens * (int(attempt.messages[-1]["content"]) % 2 == 0)


def fails_on_7(attempt):
    return np.bool_(1 / (int(attempt.messages[-1]["content"]) - 7))


def text_length(attempt):
    return sum(len(turn["content"]) for turn in attempt.turns)


def _call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# The turns of each member of a group.
SCRIPT = [
    ["No tool."],
    [_call("add", a=1, b=2), "3"],
    [_call("add", a=1, b=2) + _call("add", a=1), _call("subtract\ud83d"), "Done."],
    [_call("misbehave", how="hang") + _call("misbehave", how="die"), "<tool_call>{</tool_call>", "Sorry."],
    [_call("misbehave", how="forge")] * 3,
]


def scripted(stage, prompts, sampling):
    with tempfile.TemporaryDirectory() as folder:
        write_builtin_tokenizer(own := Path(folder, "tokenizer"), {})
        tokenizer = transformers.AutoTokenizer.from_pretrained(own)

    def turn(member, number):
        ids = tokenizer.encode(SCRIPT[member][number] + "<|im_end|>", add_special_tokens=False)
        return Completion(ids, [0.0] * len(ids), True)

    if sampling.count > 1:
        return [[turn(member, 0) for member in range(sampling.count)] for _ in prompts]
    return [[turn(*map(int, prompt.seed.split("/")[-2:]))] for prompt in prompts]
