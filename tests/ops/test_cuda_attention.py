"""The call to PyTorch's flash attention, held against its signature and its documented meaning, with no GPU."""

import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import varlen

from ops import limits
from ops.registry import find_kernel
from ops.self_check import find_mismatch
from ops.trials import Trials
from tests.support.traits import MODEL


@pytest.mark.skipif(bool(limits.missing_package("torch", "2.13")), reason="the planner pins this kernel on older torch")
def test_windows_and_ends_mean_what_torch_documents(monkeypatch):
    signature = inspect.signature(varlen.varlen_attn)

    def stand_in(query, key, value, *args, **kwargs):
        given = signature.bind(query, key, value, *args, **kwargs).arguments
        samples, (before, after) = list(itertools.pairwise(given["cu_seq_q"].tolist())), given["window_size"]
        assert given["cu_seq_q"].dtype == torch.int32
        assert given["max_q"] == max(end - start for start, end in samples)
        seen = torch.block_diag(*(torch.ones(end - start, end - start) for start, end in samples))
        seen = seen.triu(-before) if before >= 0 else seen
        seen = seen.tril(after) if after >= 0 else seen
        heads = (x.transpose(0, 1) for x in (query, key, value))
        options = {"scale": given["scale"], "enable_gqa": given["enable_gqa"]}
        return F.scaled_dot_product_attention(*heads, seen.bool(), **options).transpose(0, 1)

    monkeypatch.setattr(varlen, "varlen_attn", stand_in)
    key = "attn_implementation"
    kernel, trials = find_kernel(key, "flash_attention_2", "cuda"), Trials(MODEL, [9, 1, 5], 0).of(key)
    assert [find_mismatch(key, kernel, trial, MODEL, torch.device("cpu")) for trial in trials] == [None] * 3
