import json
from collections import Counter
from dataclasses import replace

import psutil
import pytest
import torch
from PIL import Image

from data.batch import collate
from data.dataset import Loader, Row
from data.feed import Feed, FeedRank
from data.order import Cursor
from data.packing import Packer
from data.plan import make_schedule
from tests.support.jobs import on_ranks, plan_for
from tests.support.reference import stock_samples
from tests.support.tiny_models import load_stock
from training.trainer import build_trainer


def encoder_for(plan):
    return plan.model.encoder(plan.data.limit)


def read(plan, row):
    return plan.data.train.read(Row(0, row))


@pytest.mark.parametrize("first_stage", [True, False])
def test_a_rank_of_64_works_on_at_most_twice_its_share(model_folder, tmp_path, monkeypatch, first_stage):
    ranks, rows = 64, 256
    Image.new("RGB", (16, 16)).save(tmp_path / "a.png")
    data = [{"instruction": "1" * (row % 7), "output": "2" * (1 + row % 5), "image": "a.png"} for row in range(rows)]
    (tmp_path / "rows.json").write_text(json.dumps(data))
    plan = plan_for(
        tmp_path,
        f"model.path={model_folder('qwen3_vl')}",
        f"data.path={tmp_path / 'rows.json'}",
        "data.shuffle=false",
        f"train.global_batch_size={rows}",
    )
    encoder, schedule, work = encoder_for(plan), make_schedule(plan.settings, plan.task, plan.data, 0), Counter()

    def encode(conversation):
        work["tokenised"] += 1
        return [encoder.encode(conversation)]

    decode = encoder.images.decode
    monkeypatch.setattr(encoder.images, "decode", lambda picture: work.update(["decoded"]) or decode(picture))
    packer = Packer(ranks, 1, 1, 2048, True)
    rows_loader = Loader(plan.data.train, encode, encoder.images)
    readers = [FeedRank(rank, ranks, rank, first_stage) for rank in range(ranks)]
    feeds = [Feed(rows_loader, schedule, packer, reader, None, 0, rows) for reader in readers]
    shares = [feed.measure([Row(0, row) for row in range(rank, rows, ranks)]) for rank, feed in enumerate(feeds)]
    labels = 0
    for feed in feeds:
        work.clear()
        (step,) = replace(feed, all_gather_object=lambda own: shares if own else [None] * ranks).steps(Cursor())
        assert 0 < work["tokenised"] <= 2 * rows / ranks
        assert work["decoded"] == (rows / ranks if first_stage else 0)
        labels += sum(len(batch.targets) for batch in step.batches)
    assert labels == step.labels == sum(row % 5 + 2 for row in range(rows))


def test_rotary_positions_equal_the_stock_models(model_folder, corpus, tmp_path):
    folder = model_folder("qwen3_vl")
    plan = plan_for(tmp_path, f"model.path={folder}", f"data.path={corpus(True)}")
    encoder, stock, rows = encoder_for(plan), load_stock(folder).model, (3, 0, 18)
    batch = collate([encoder.encode(read(plan, row)) for row in rows], encoder.images, packed=True, pixels=None)
    samples = stock_samples(folder, corpus(True), max_length=2048)
    expected = torch.cat([stock.get_rope_index(**samples[row])[0] for row in rows], dim=-1)
    assert torch.equal(batch.position_ids[1:], expected)


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3"])
def test_no_length_limit_cuts_through_a_picture(model_folder, tmp_path, name):
    Image.new("RGB", (32, 16)).save(tmp_path / "a.png")
    row = {"history": [["<image>1", "2"]], "instruction": "<image>3", "output": "4", "images": ["a.png"] * 2}
    (tmp_path / "rows.json").write_text(json.dumps(row))
    plan = plan_for(tmp_path, f"model.path={model_folder(name)}", f"data.path={tmp_path / 'rows.json'}")
    encoder = encoder_for(plan)
    whole = encoder.encode(read(plan, 0))
    outcomes = set()
    for limit in range(2, len(whole.ids) + 1):
        sample = replace(encoder, max_length=limit).encode(read(plan, 0))
        assert len(sample.ids) <= limit
        assert sample.labelled.sum() == whole.labelled[:limit].sum()
        assert sample.is_image.sum() == len(sample.pictures) * whole.is_image.sum() / 2
        outcomes.add(len(sample.pictures))
    assert outcomes == {0, 1, 2}


def _files_opened_by_a_step(plan, mesh):
    steps = build_trainer(plan, mesh).feed.steps(Cursor())
    before = psutil.Process().num_fds()
    step = next(steps)
    return len(step.batches), psutil.Process().num_fds() - before


def test_workers_keep_no_file_open_for_a_tensor(model_folder, corpus, tmp_path):
    options = ["data.packing=false", "data.workers=1", f"data.path={corpus(True)}"]
    plan = plan_for(tmp_path, f"model.path={model_folder('qwen3_vl')}", *options)
    ((batches, opened),) = on_ranks(_files_opened_by_a_step, plan)
    assert batches == 16
    assert opened < 2 * batches


@pytest.mark.parametrize(("name", "budget", "tokens"), [("qwen3_vl", 512, 8), ("idefics3", 256, 4)])
def test_a_pixel_budget_bounds_a_pictures_tokens(model_folder, tmp_path, name, budget, tokens):
    Image.new("RGB", (64, 32)).save(tmp_path / "a.png")
    (tmp_path / "rows.json").write_text(json.dumps({"instruction": "Q", "output": "A", "image": "a.png"}))
    options = (f"model.path={model_folder(name)}", f"data.path={tmp_path / 'rows.json'}")
    plans = [plan_for(tmp_path, *options, f"data.max_pixels={most}") for most in ("null", budget)]
    free, bounded = (encoder_for(plan).encode(read(plan, 0)).is_image.sum() for plan in plans)
    assert free > bounded == tokens
    (pixels, *_) = encoder_for(plans[1]).images.pixels([Image.new("RGB", (64, 32))]).values()
    assert pixels.numel() == budget * 3 * (2 if name == "qwen3_vl" else 1)  # Qwen's patches hold two frames
