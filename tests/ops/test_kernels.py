"""Every kernel against eager. `-m npu` and `-m cuda` run these on real hardware, `make test-ascend` on stand-ins."""

from dataclasses import replace

import pytest
import torch
from transformers.models.glm.modeling_glm import apply_rotary_pos_emb

from ops.detection import DeviceInfo, detect
from ops.eager import delta_net
from ops.eager.attention import Pattern
from ops.eager.pointwise import rotate
from ops.portable.patches import embed_patches
from ops.registry import KERNELS, find_kernel, fitting_kernels
from ops.self_check import find_mismatch, trials_of
from ops.traits import Experts, Heads
from ops.trials import Trials
from tests.support.lane import IN_LANE
from tests.support.traits import MODEL

# The device that a kernel is for, and the one that it runs on.
NPU = [pytest.param("npu", "npu", marks=pytest.mark.npu), *([("npu", "cpu")] if IN_LANE else [])]
DEVICES = [("cpu", "cpu"), pytest.param("cuda", "cuda", marks=pytest.mark.cuda), *NPU]
VARIANTS = {
    "bf16": MODEL,
    "fp32": replace(MODEL, precision="fp32"),
    "partial rotary, zero-centred norms, one expert": replace(
        MODEL, heads=Heads(6, 1, 256, 64), zero_centred_norms=True, experts=Experts(1, 1, 96)
    ),
}


def kernels_to_try(key, model, made_for, device):
    return fitting_kernels(key, model, detect(device) if made_for == device else DeviceInfo(made_for))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("key", [key for key, kernels in KERNELS.items() if len(kernels) > 1])
@pytest.mark.parametrize(("made_for", "device"), DEVICES)
def test_outputs_and_gradients(made_for, device, key, variant):
    model = VARIANTS[variant]
    trials, kernels = trials_of(key, model), kernels_to_try(key, model, made_for, device)
    problems = {
        (kernel.name, number, trial.name): find_mismatch(key, kernel, trial, model, torch.device(device))
        for kernel in kernels
        for number, trial in enumerate(trials)
    }
    assert set(problems.values()) == {None}, problems


@pytest.mark.parametrize(("made_for", "device"), DEVICES)
def test_a_token_changes_nothing_before_it_or_in_another_sample(made_for, device):
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 12, 2, 64).to(device, torch.bfloat16)
    changed = inputs.clone()
    changed[:, 0, 3] += 1
    for kernel in kernels_to_try("attn_implementation", MODEL, made_for, device):
        before, after = (kernel.load()(*x, Pattern([7, 5], True, 0.125)) for x in (inputs, changed))
        assert (before != after).flatten(2).any(2).nonzero().tolist() == [[0, 3], [0, 4], [0, 5], [0, 6]], kernel.name


def test_samples_that_a_cpu_takes_in_blocks_of_keys():
    key, model = "attn_implementation", replace(MODEL, precision="fp32", tower=None, sliding_window=False)
    (trial,) = Trials(model, [97, 192, 192, 803], 0).of(key)
    assert find_mismatch(key, find_kernel(key, "sdpa", "cpu"), trial, model, torch.device("cpu")) is None


@pytest.mark.parametrize(("made_for", "device"), NPU)
def test_more_samples_than_one_npu_call_takes(made_for, device):
    key, model = "attn_implementation", replace(MODEL, heads=Heads(2, 1, 16), tower=None, sliding_window=False)
    (trial,) = Trials(model, [2, 1] * 600, 0).of(key)
    assert find_mismatch(key, find_kernel(key, "flash_attention_2", "npu"), trial, model, torch.device(device)) is None


@pytest.mark.parametrize(("made_for", "device"), NPU)
def test_interleaved_rotary_with_each_rows_own_positions(made_for, device):
    key, model = "rotary_pos_emb_implementation", replace(MODEL, heads=Heads(4, 2, 128, 64), tower=None)
    (trial,) = Trials(model, [12], 0).of(key)
    angles = torch.randn(3, 4, 32).repeat_interleave(2, -1)

    def call(kernel, *heads):
        query, key = (x.view(3, 4, *x.shape[2:]).transpose(1, 2) for x in heads)
        return kernel(query, key, angles.cos().to(query), angles.sin().to(query), interleaved=True)

    kernel = find_kernel(key, "npu", "npu")
    assert find_mismatch(key, kernel, replace(trial, call=call), model, torch.device(device)) is None


@pytest.mark.parametrize(("made_for", "device"), NPU)
def test_a_zero_centred_norm_keeps_small_weights_apart(made_for, device):
    hidden, weight = torch.full((1, 64), 3.0).to(device, torch.bfloat16), torch.zeros(64).to(device, torch.bfloat16)
    hidden[0, 1] = 0  # the others are normed to 1.00791, just above the bf16 number 1.0078125
    weight[0] = 0.00389  # lost beside a one in bf16, but enough to carry that over the next rounding edge
    normed = find_kernel("rms_norm_implementation", "npu", "npu").load()(hidden, weight, 0.0, True)
    assert normed[0, 0] > normed[0, 2]


def test_the_reference_for_interleaved_rotary_is_glms():
    query, key, angles = torch.randn(2, 4, 5, 16), torch.randn(2, 2, 5, 16), torch.randn(2, 5, 4)
    halves, pairs = angles.repeat(1, 1, 2), angles.repeat_interleave(2, -1)
    expected = apply_rotary_pos_emb(query, key, halves.cos(), halves.sin())
    torch.testing.assert_close(rotate(query, key, pairs.cos(), pairs.sin(), interleaved=True), expected)


@pytest.mark.parametrize(
    ("convolution", "shape"),
    [(torch.nn.Conv3d(3, 8, (2, 4, 4), (2, 4, 4)), (5, 3, 2, 4, 4)), (torch.nn.Conv2d(3, 8, 4, 4), (2, 3, 14, 9))],
)
def test_patches_as_a_matrix_product(convolution, shape):
    pixels = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    outputs = embed_patches(convolution, pixels), convolution(pixels)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), [pixels, *convolution.parameters()]) for x in outputs)
    )


def test_the_eager_delta_net_is_plain_torch_whatever_is_installed():
    for function in (delta_net._convolve, delta_net.chunked_rule):
        assert function.__code__.co_filename.endswith("modeling_qwen3_5.py")


def test_the_delta_rules_inverse_is_as_exact_as_a_solver_on_keys_that_repeat():
    """Then the system is all ones, whose powers would reach 1e18."""
    generator = torch.Generator().manual_seed(0)
    system = torch.stack([torch.ones(64, 64), torch.rand(64, 64, generator=generator)])
    right, options = torch.randn(2, 64, 8, generator=generator), {"upper": False, "unitriangular": True}
    expected = torch.linalg.solve_triangular(system.double(), right.double(), **options).float()
    torch.testing.assert_close(delta_net._solve_by_products(system, right, **options), expected, rtol=1e-4, atol=1e-4)


def test_a_norms_weight_gets_its_gradient_of_many_bf16_tokens():
    torch.manual_seed(0)
    inputs, upstream = [torch.randn(4096, 64) + 1, torch.randn(64)], torch.randn(4096, 64) + 1
    gradients = []
    for name, dtype in (("eager", torch.float32), ("lean", torch.bfloat16)):
        hidden, weight = (tensor.bfloat16().to(dtype).requires_grad_() for tensor in inputs)
        find_kernel("rms_norm_implementation", name, "cpu").load()(hidden, weight, 1e-6).backward(upstream.to(dtype))
        gradients.append(weight.grad.float())
    torch.testing.assert_close(*gradients, rtol=2**-7, atol=0)
