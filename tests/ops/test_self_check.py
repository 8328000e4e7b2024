"""A wrong kernel stops the run before anything is trained."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from conf.errors import RunError
from conf.settings import compose_settings
from ops import eager, limits, linear
from ops.decoding import Cache
from ops.detection import detect
from ops.eager.attention import attend
from ops.eager.delta_net import convolve, delta_rule
from ops.eager.experts import run_experts
from ops.eager.pointwise import rms_norm, rotate
from ops.feature_trials import Features
from ops.fp8 import DelayedScaling
from ops.nf4 import Packing
from ops.registry import Kernel, find_kernel
from ops.selection import Choice
from ops.self_check import check_features, check_kernels
from tests.support.jobs import on_ranks, train_and_record
from tests.support.traits import MODEL


def changed_attention(**changes):
    return lambda *inputs: attend(*inputs[:3], replace(inputs[3], **{k: f(inputs[3]) for k, f in changes.items()}))


def fails(*_):
    raise OSError("EZ9999")


FAULTS = {
    "sees the future": ("attn", changed_attention(is_causal=lambda _: False)),
    "hides half of an image": ("attn", changed_attention(is_causal=lambda _: True)),
    "mixes samples": ("attn", changed_attention(lengths=lambda pattern: [sum(pattern.lengths)])),
    "one key too many": ("attn", changed_attention(window=lambda pattern: pattern.window and pattern.window + 1)),
    "forgets far keys": ("attn", changed_attention(window=lambda pattern: min(pattern.window or 128, 128))),
    "wrong eps": ("rms_norm", lambda hidden, weight, eps, *rest: rms_norm(hidden, weight, 10 * eps, *rest)),
    "scale of one": ("attn", changed_attention(scale=lambda _: 1.0)),
    "no gradient": ("moe", lambda *inputs: run_experts(*inputs[:4], inputs[4].detach(), inputs[5])),
    "not a number": ("rms_norm", lambda *inputs: rms_norm(*inputs) * torch.nan),
    "wrong pairs": ("rotary_pos_emb", lambda *inputs: rotate(*inputs, interleaved=True)),
    "leaky convolution": ("causal_conv1d", lambda *inputs: convolve(*inputs[:-1], [sum(inputs[-1])])),
    "leaky state": ("chunk_gated_delta_rule", lambda *inputs: delta_rule(*inputs[:-1], [sum(inputs[-1])])),
    "raises": ("swiglu_mlp", fails),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_known_kind_of_fault_is_caught_in_bf16(monkeypatch, fault):
    operator, function = FAULTS[fault]
    monkeypatch.setattr(eager, "faulty", function, raising=False)
    key, safe = f"{operator}_implementation", "sdpa" if operator == "attn" else "eager"
    cause = "raised OSError: EZ9999" if fault == "raises" else "differs from eager's"
    with pytest.raises(RunError, match=f"{cause}.*Add ops_implementation.{key}={safe}"):
        check_kernels({key: Kernel("faulty", "eager.faulty")}, MODEL, torch.device("cpu"))


def check_all_features(model=MODEL, device="cpu"):
    fp8 = None if limits.fp8(detect(device)) else compose_settings("fp8=hybrid").fp8
    features = Features(decodes=True, adapts=True, quantises=True, fp8=fp8)
    swiglu = {"cpu": "lean", "cuda": "liger_kernel", "npu": "npu"}[device]
    names = {"attn_implementation": "sdpa", "swiglu_mlp_implementation": swiglu}
    kernels = {key: find_kernel(key, name, device) for key, name in names.items()}
    return check_features(features, kernels, model, torch.device(device))


@pytest.mark.parametrize("changes", [{}, {"precision": "fp32", "alibi": True}])
@pytest.mark.parametrize("device", ["cpu", *(pytest.param(d, marks=getattr(pytest.mark, d)) for d in ("cuda", "npu"))])
def test_it_covers_decoding_adapters_nf4_and_fp8(device, changes):
    tried = check_all_features(replace(MODEL, **changes), device)
    has_fp8 = device == "cpu" or not limits.fp8(detect(device))
    assert tried == ["linear layers", "adapters", "NF4", *["FP8"] * has_fp8, "gradient sums", "decoding"]


@pytest.mark.parametrize(
    ("feature", "owner", "name", "fault"),
    [
        ("decoding", Cache, "_mask", lambda right: lambda *args: right(*args).roll(1, -1)),
        ("adapters", linear, "_scaled_product", lambda _: lambda left, right, scale: left @ right),
        ("NF4", Packing, "unpack", lambda right: lambda own, packed: right(own, packed) * packed.itemsize / 4),
        ("FP8", DelayedScaling, "inverse_scale", lambda right: lambda own, _, kind: right(own, 0, kind)),
    ],
)
def test_a_fault_in_each_of_those_is_caught(monkeypatch, feature, owner, name, fault):
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    with pytest.raises(RunError, match=f"self-check of {feature}"):
        check_all_features()


def _train_with_a_fault_on_rank_1(plan, mesh):
    eager.faulty = FAULTS["mixes samples"][1] if mesh.tp_rank == 1 else attend
    return train_and_record(plan, mesh)


@pytest.mark.parametrize("checked", [True, False])
def test_a_wrong_kernel_on_one_rank_stops_the_run(parity_plan, tmp_path, checked):
    plan = parity_plan("qwen3", f"parallel=tp2 hardware.self_check={checked}")
    faulty = {"attn_implementation": Choice(Kernel("faulty", "eager.faulty"), True, None)}
    plan = replace(plan, operators=plan.operators | faulty)
    with pytest.raises(RunError, match="self-check of attn_implementation=faulty") if checked else nullcontext():
        on_ranks(_train_with_a_fault_on_rank_1, plan)
    assert (tmp_path / "metrics.jsonl").exists() != checked
