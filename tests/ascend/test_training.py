"""Whole runs through the real torch_npu's schemas and derivatives, with stand-ins for its kernels."""

import inspect
import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch_npu

from tests.ascend.kernels import with_kernels
from tests.ascend.stand_ins import CALLS, HALF_TYPES
from tests.support.jobs import on_ranks, read_metrics, train_and_record
from tests.support.parity import check_parity
from tests.support.prefixes import seeing_sharing, with_openings
from tests.support.reference import train_stock

EVERYWHERE = {"npu_fusion_attention", "npu_rms_norm", "npu_rotary_mul"}
EXPERTS = {"npu_grouped_matmul", "npu_moe_token_permute", "npu_moe_token_unpermute"}
LOSS = {"fused_linear_online_max_sum", "fused_cross_entropy_loss_with_max_sum"}
HCCL_TYPES = {f"torch.{name}" for name in ("int8", "int16", "int32", "int64", "float16", "bfloat16", "float32")}


def _train_and_watch(plan, mesh):
    HALF_TYPES.append(torch.float32)
    reductions = set()

    def watched(collective):
        def call(*args, **kwargs):
            given = inspect.signature(collective).bind(*args, **kwargs).arguments
            operation = given.get("op") or dist.ReduceOp.SUM
            reductions.add((str(next(iter(given.values())).dtype), operation in (dist.ReduceOp.SUM, dist.ReduceOp.MAX)))
            return collective(*args, **kwargs)

        return call

    dist.all_reduce, dist.reduce_scatter_tensor = watched(dist.all_reduce), watched(dist.reduce_scatter_tensor)
    gradients = train_and_record(plan, mesh)
    (plan.settings.output_dir / f"seen{dist.get_rank()}.json").write_text(json.dumps([CALLS, list(reductions)]))
    return gradients


@pytest.mark.parametrize("preset", ["npu", "npu_fused"])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("qwen3_vl", "parallel=tp2pp2"),
        ("qwen3_moe", "parallel=tp2pp2 hardware.devices=8 train.recompute=full"),
        ("qwen3_5", "parallel=tp2pp2 train.recompute=full"),
        ("qwen2", "hardware.devices=2"),
        ("idefics3", "data.packing=false train.micro_batch_size=3"),
    ],
)
def test_gradients_equal_the_stock_models(parity_plan, tmp_path, model, options, preset):
    plan = with_kernels(parity_plan(model, options), preset)
    check_parity(plan, work=_train_and_watch)
    seen = [json.loads(path.read_text()) for path in tmp_path.glob("seen*.json")]
    expected = EVERYWHERE | (EXPERTS if model == "qwen3_moe" else set())
    expected |= {"npu_swiglu"} if preset == "npu_fused" else set()
    underived = {"npu_grouped_matmul"} & expected | (LOSS if preset == "npu_fused" else set())
    underived |= {"npu_add_rms_norm"} if model != "qwen3_5" else set()
    called = {name for calls, _ in seen for name in calls}
    backward = {name for name in called if name.endswith(("_grad", "_backward"))}
    assert called - backward == expected | underived
    assert {name.rpartition("_")[0] for name in backward} == expected - underived
    assert {dtype in HCCL_TYPES and is_plain for _, reductions in seen for dtype, is_plain in reductions} == {True}


def test_samples_share_their_prefixes(parity_plan, corpus, tmp_path):
    options = f"parallel=tp2 data.path={with_openings(corpus(True), tmp_path / 'rows')} train.micro_batch_size=3"
    check_parity(with_kernels(parity_plan("qwen3_vl", options)), work=partial(seeing_sharing, _train_and_watch))


@pytest.mark.parametrize(
    ("model", "kernels"),
    [
        ("gemma3_text", EVERYWHERE),
        ("glm4_moe", EVERYWHERE | EXPERTS | {"npu_swiglu", "npu_add_rms_norm"}),
        ("gpt_oss", EVERYWHERE - {"npu_fusion_attention"}),
    ],
)
def test_a_derived_family_takes_the_kernels_that_fit_it(parity_plan, tmp_path, model, kernels):
    check_parity(with_kernels(parity_plan(model, "parallel=tp2")), work=_train_and_watch)
    called = {name for path in tmp_path.glob("seen*.json") for name in json.loads(path.read_text())[0]}
    assert {name for name in called if not name.endswith(("_grad", "_backward"))} == kernels | LOSS


def _calls_by_module(plan, mesh):
    HALF_TYPES.append(torch.float32)
    callers, stack = set(), []

    def leave(module, *_):
        callers.update((type(module).__name__, name) for name in CALLS)
        CALLS.clear()

    def enter(module, _):
        leave(stack[-1]) if stack else CALLS.clear()
        stack.append(module)

    torch.nn.modules.module.register_module_forward_pre_hook(enter)
    torch.nn.modules.module.register_module_forward_hook(lambda *_: leave(stack.pop()), always_call=True)
    train_and_record(plan, mesh)
    return {(module.removeprefix("Qwen3_5"), name.removeprefix("npu_")) for module, name in callers}


def test_every_site_of_qwen3_5_calls_its_kernel(parity_plan):
    (callers,) = on_ranks(_calls_by_module, with_kernels(parity_plan("qwen3_5", "train.recompute=none"), "npu_fused"))
    attention = {
        (site, name) for site in ("Attention", "VisionAttention") for name in ("fusion_attention", "rotary_mul")
    }
    norms = {("RMSNorm", "rms_norm"), ("RMSNormGated", "rms_norm"), ("RMSNormGated", "swiglu")}
    assert callers == attention | norms | {("MLP", "swiglu")} | {("Linear", name) for name in LOSS}


@pytest.mark.parametrize("model", ["qwen3_moe", "qwen3_5"])
def test_bf16_passes_the_self_check_and_the_kernels_type_rules(parity_plan, tmp_path, model):
    options = "parallel=tp2 train.precision=bf16 hardware.self_check=true stages=[train]"
    plan = with_kernels(parity_plan(model, options), "npu_fused")
    on_ranks(train_and_record, plan)
    assert "The self-check passed: 6 kernel(s)" in (tmp_path / "train.log").read_text()
    assert read_metrics(tmp_path)[0]["loss"] == pytest.approx(
        train_stock(plan.model.files.folder, plan.settings.data.path, ())[0][0]["loss"], rel=2**-8
    )


@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
def test_the_vendors_grouped_matmul_has_no_derivative_of_its_own():
    rows, weight = torch.ones(3, 4, requires_grad=True), torch.ones(1, 4, 5, requires_grad=True)
    (product,) = torch_npu.npu_grouped_matmul(
        [rows], [weight], group_list=torch.tensor([3]), split_item=2, group_type=0
    )
    if product.requires_grad:
        product.sum().backward()
    assert rows.grad is weight.grad is None
