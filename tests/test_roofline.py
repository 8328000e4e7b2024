"""The roofline's counts, against closed forms."""

import pytest

from tests.support.forked import python
from tests.support.jobs import ROOT

LAYERS, WIDTH, INNER, HEADS, KV_HEADS, HEAD, VOCABULARY, TOKENS = 2, 2048, 6144, 16, 8, 128, 151936, 2048


def run_roofline(*options):
    sizes = f"model.config.num_hidden_layers={LAYERS} data.max_length={TOKENS} train.global_batch_size=2".split()
    result = python("-m", "benchmarks.roofline", *sizes, *options, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    names = ("launches", "waits", "tflop")
    totals = [line.replace(",", "").split()[1:] for line in result.stdout.splitlines() if line.split()[:1] == ["all"]]
    return [dict(zip(names, map(float, cells), strict=False)) for cells in totals]


@pytest.mark.slow
def test_a_dense_step_does_the_work_of_the_closed_form():
    ours, peer = run_roofline("model=qwen3_1_7b", "hardware=ascend", "hardware.devices=1")
    weights = LAYERS * WIDTH * (3 * INNER + 2 * HEAD * (HEADS + KV_HEADS)) + WIDTH * VOCABULARY
    attention = 7 * LAYERS * HEADS * HEAD * TOKENS  # causal: two products forward and five backward, each half done
    assert ours["tflop"] == pytest.approx(2 * TOKENS * (6 * weights + attention) / 1e12, abs=0.06)
    assert ours["tflop"] <= peer["tflop"] and ours["launches"] < peer["launches"]


@pytest.mark.slow
def test_a_layer_of_experts_makes_the_host_wait_only_for_its_exchange():
    job = ("model=qwen3_30b_a3b", "hardware=cuda", "hardware.devices=2", "train.recompute=none")
    (sharded, _), (exchanging, _) = run_roofline(*job), run_roofline(*job, "parallel.ep=2")
    assert exchanging["waits"] - sharded["waits"] == LAYERS
