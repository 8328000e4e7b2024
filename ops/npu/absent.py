"""Imported first by a rank that does not run on an NPU, so that torch_npu neither loads nor needs CANN."""

from ops.npu.diagnosis import allow_torch_npu

allow_torch_npu(False)
