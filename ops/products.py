"""The matrix products of linear layers, in the run's precision. FP8 has a subclass."""

import functools

import torch
from torch import Tensor

# Which of a layer's tensors a factor is.
INPUT, WEIGHT, GRADIENT = range(3)
_LEAST_FOR_ONEDNN = 2**22  # multiplications; below this its set-up takes longer than the product
_ROWS_IN_CACHE, _TRANSPOSED_COLUMNS = 512, 128


class Products:
    keeps_input = True  # False: what `cast` gives is smaller than the input, and so is kept in its place

    def cast(self, matrix: Tensor, kind: int, by_rows: bool, by_columns: bool) -> tuple[Tensor, Tensor]:
        """The matrix for products along its rows, and for those along its columns. Only those asked for are valid."""
        return matrix, matrix

    def multiply(
        self, left: Tensor, right: Tensor, kinds: tuple[int, int], bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        return multiply(left, right, bias, out)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor, kinds: tuple[int, int]) -> None:
        add_product(total, left, right)


def multiply(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    if suits_onednn(left, right):
        product = multiply_by_onednn(left, right, bias)
        return product if out is None else out.copy_(product)
    return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if suits_onednn(left, right):
        total.add_(multiply_by_onednn(left, right))
    else:
        total.addmm_(left, right)


def add_gradient(total: Tensor, upstream: Tensor, inputs: Tensor) -> None:
    """Add a weight's gradient to its fp32 sum."""
    if inputs.dtype != total.dtype:
        total.add_(torch.mm(upstream.t(), inputs))
    elif len(total) > 8 * _ROWS_IN_CACHE and suits_onednn(upstream.t(), inputs):
        # oneDNN copies a transposed factor and adds nothing in place. For a head, both would go through memory.
        for rows, part in zip(total.split(_ROWS_IN_CACHE), upstream.split(_ROWS_IN_CACHE, 1), strict=True):
            add_product(rows, part.contiguous().t(), inputs)
    else:
        add_product(total, upstream.t(), inputs)


def multiply_by_onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if left.ndim == 2 and left.stride(1) > 1:  # torch's own copy of a transposed matrix takes one thread
        left = torch.cat(left.split(_TRANSPOSED_COLUMNS, 1), 1)
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


@functools.cache
def prefers_onednn() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, and oneDNN uses it. Elsewhere MKL is as quick or quicker.

    A rule and not a timing, since the two round differently and a resumed run must get the same one.
    """
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    described: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # from torch 2.11 on
    is_amd = "AMD" in str(described.get("cpu_name"))
    return has_both and is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    """`right` may be transposed."""
    if left.dtype is not torch.float32 or not left.is_cpu or not prefers_onednn():
        return False
    return left.numel() * right.numel() >= _LEAST_FOR_ONEDNN * left.shape[-1]
