"""Ascend: torch_npu's kernels, and finding out why it does not load."""
