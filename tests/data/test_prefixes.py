"""A pack's shared prefixes are computed once, and nothing else changes."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from data.batch import collate
from data.prefixes import Prefixes, count_repeated, least_repeated, on_whole_samples, share_prefixes
from data.samples import Sample
from models.loading import shares_prefixes
from tests.support.jobs import on_ranks, plan_for, read_metrics, train_and_record
from tests.support.parity import check_parity
from tests.support.prefixes import seeing_sharing, with_openings
from tests.support.tiny_models import has_vision, write_model
from tests.support.tuning import slow

CPU = torch.device("cpu")


def pack(*prompts):
    return collate([Sample.of_prompt(np.array(prompt)).followed_by([7]) for prompt in prompts], None, True, None)


@given(st.lists(st.lists(st.sampled_from([1, 2, 256, 257]), min_size=1, max_size=7), min_size=2, max_size=8))
def test_each_prefix_is_computed_once_and_stands_for_itself(prompts):
    whole = pack(*prompts)
    starts = [tuple(prompt[:end]) for prompt in prompts for end in range(1, len(prompt))]
    assert count_repeated(whole) == len(starts) - len(set(starts))
    own, prefixes = share_prefixes(whole, 1 / 12, CPU)
    if prefixes:
        histories = [(*prompt, 7)[:end] for prompt in prompts for end in range(1, len(prompt) + 2)]
        assert [histories[place] for place in prefixes.distinct[prefixes.sources]] == histories
        assert own.input_ids[:, prefixes.sources].equal(whole.input_ids)
        assert own.position_ids[:, prefixes.sources].equal(whole.position_ids)
        assert prefixes.distinct[own.label_places].equal(whole.label_places)


def test_a_prefix_ends_at_an_image():
    whole = pack([1, 2, 9, 9, 3, 4], [1, 2, 9, 9, 3, 4])
    assert count_repeated(whole) == 5
    assert count_repeated(whole._replace(image_places=torch.tensor([2, 3, 9, 10]))) == 2


def test_a_short_prefix_is_not_worth_it():
    assert share_prefixes(pack([1, *range(20)], [1, *range(20, 40)]), 1 / 12, CPU)[1] is None
    a_tenth = pack([1] * 4 + [2] * 15, [1] * 4 + [3] * 15)
    cases = [("none", 576, True), ("selective", 576, True), ("none", 1024, False), ("none", 4096, False)]
    assert [bool(share_prefixes(a_tenth, least_repeated(*case), CPU)[1]) for case in cases] == [1, 0, 0, 1]


def test_a_model_that_sees_later_tokens_shares_nothing(parity_plan, corpus, tmp_path):
    folder = write_model("qwen3", tmp_path / "model", {"is_causal": False})
    options = f"model.path={folder} data.path={with_openings(corpus(False), tmp_path / 'rows')} parallel=single"
    check_parity(parity_plan("qwen3", f"{options} train.micro_batch_size=3"))


@pytest.mark.parametrize(
    ("options", "shares"),
    [("", True), ("peft=lora peft.dropout=0.1", False), ("+model.config.attention_dropout=0.1", False)],
)
def test_each_sample_keeps_its_own_dropout(parity_plan, options, shares):
    plan = parity_plan("qwen3", options)
    assert shares_prefixes(plan.model, plan.model.text_config, plan.kernels) == shares


def test_a_shared_tokens_gradient_is_summed_in_fp32():
    key = torch.ones(1, 2, 1, dtype=torch.bfloat16, requires_grad=True)
    prefixes = Prefixes(torch.tensor([0, 1000]), torch.tensor([0] * 1000 + [1]))
    on_whole_samples(prefixes, lambda whole: whole.float().cumsum(1), key)[0, 1].backward()
    assert key.grad.flatten().tolist() == [1000, 1]


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("qwen3_vl", "parallel=single train.recompute=full"),
        slow("qwen3_5", "parallel=pp2 parallel.cp=2"),
        slow("gemma3", "parallel=tp2 parallel.sequence_parallel=true"),
    ],
)
def test_gradients_are_the_stock_models(model, layout, parity_plan, corpus, tmp_path):
    rows = with_openings(corpus(has_vision(model)), tmp_path / "rows")
    check_parity(
        parity_plan(model, f"{layout} data.path={rows} train.micro_batch_size=3"),
        work=partial(seeing_sharing, train_and_record),
    )


def test_mfu_counts_a_shared_prompt_once(model_folder, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps([{"instruction": "1" * 50, "output": str(n)} for n in range(4)]))
    job = f"model.path={model_folder('qwen3')} data.path={tmp_path}/rows.json train.global_batch_size=4 parallel.dp=2"
    flops = {}
    for packing in (True, False):
        options = f"{job} train.max_steps=1 train.micro_batch_size=2 hardware.peak_tflops=1 data.packing={packing}"
        on_ranks(train_and_record, plan := plan_for(tmp_path / str(packing), *options.split(), "stages=[train]"))
        (row,) = read_metrics(tmp_path / str(packing))
        flops[packing] = row["mfu"] * 2e12 * row["tokens"] / row["tokens_per_s"]
    assert 2 * 50 <= (flops[False] - flops[True]) / plan.estimate.flops.per_token < row["tokens"] / 2


def test_the_plan_times_a_shared_prompt_once(model_folder, tmp_path):
    def plan(opening):
        rows = [{"prompt": opening(n) * 200, "chosen": "1", "rejected": "2"} for n in range(8)]
        (tmp_path / "pairs.json").write_text(json.dumps(rows))
        return plan_for(tmp_path, "task=dpo", f"model.path={model_folder('qwen3')}", f"data.path={tmp_path}/pairs.json")

    alike, apart = plan(lambda _: "1"), plan(str)
    assert 0.47 < apart.data.lengths.repeated_share(4 * apart.data.lengths.mean) < 0.52
    assert 0.8 < alike.data.lengths.repeated_share(4 * alike.data.lengths.mean) < 0.875
    assert alike.duration.step < apart.duration.step
