"""Quantization to int8, and int8 matrix products on the CPU through oneDNN."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

MAX_INT8 = 127
MAX_7_BIT_WEIGHT = 63
ZERO_POINT = 128  # the uint8 input value that represents 0
BLOCK_VALUE_COUNT = 1 << 17  # float32 values quantized at once: 0.5 MB, which fits the CPU cache

type Activation = Callable[[Tensor], Tensor]


def quantize_rows(rows: Tensor, max_value: int = MAX_INT8) -> tuple[Tensor, Tensor]:
    """Quantize each row with a separate scale, so that no row depends on the rest of its batch.

    Args:
        rows: A float matrix.
        max_value: The integer to which the largest magnitude of a row is mapped.

    Returns:
        The int8 matrix, and the scales with the shape (rows, 1).
    """
    scales = rows.abs().amax(dim=-1, keepdim=True).add_(1e-12).div_(max_value)
    return (rows / scales).round_().to(torch.int8), scales


def quantize_inputs(rows: Tensor, activation: Activation | None = None) -> tuple[Tensor, Tensor]:
    """Apply `activation` to `rows`, and quantize the result to uint8 around ZERO_POINT.

    A large matrix is processed in blocks, which stay in the CPU cache through all the steps.

    Returns:
        The uint8 matrix, and the scales with the shape (rows, 1).
    """
    if rows.numel() > 2 * BLOCK_VALUE_COUNT:
        rows_per_block = max(1, BLOCK_VALUE_COUNT // rows.shape[1])
        blocks = [quantize_inputs(block, activation) for block in rows.split(rows_per_block)]
        value_blocks, scale_blocks = zip(*blocks, strict=True)
        return torch.cat(value_blocks), torch.cat(scale_blocks)
    if activation:
        rows = activation(rows)
    values, scales = quantize_rows(rows)
    return values.view(torch.uint8).bitwise_xor_(ZERO_POINT), scales


def create_int8_multiplier(weight: Tensor, scales: Tensor) -> Callable[[Tensor], Tensor]:
    """Pack `weight` for oneDNN, and return a function that multiplies uint8 rows by it.

    Args:
        weight: An int8 matrix with the shape (outputs, inputs).
        scales: The scale of each output.

    Returns:
        A function from the rows that `quantize_inputs` returns to their float32 products.
    """
    packed_weight = torch.ops.onednn.qlinear_prepack(weight, [64, weight.shape[1]])
    weight_zero_points = torch.zeros(len(weight), dtype=torch.long)
    # The inputs' zero point is folded into a bias, as oneDNN would recompute it on every call.
    bias = -ZERO_POINT * weight.sum(dim=1, dtype=torch.int32) * scales
    arguments: tuple[object, ...] = (
        1.0,  # input scale
        0,  # input zero point
        packed_weight,
        scales,
        weight_zero_points,
        bias,
        1.0,  # output scale
        0,  # output zero point
        torch.float32,
        "none",  # no post-operation, so the next two arguments are empty
        [],
        "",
    )
    operator = torch.ops.onednn.qlinear_pointwise
    return lambda rows: operator.default(rows, *arguments)


@functools.cache
def get_int8_weight_limit() -> int:
    """Return the largest weight that this CPU multiplies exactly, or 0 if it has no fast int8.

    Without VNNI, pairs of products are summed in 16 bits, which leaves 7 bits for a weight.
    """
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return 0
    input_count = 64
    weight = torch.full((16, input_count), MAX_INT8, dtype=torch.int8)
    rows = torch.full((2, input_count), ZERO_POINT + MAX_INT8, dtype=torch.uint8)
    try:
        product = create_int8_multiplier(weight, torch.ones(len(weight)))(rows)
    except (AttributeError, RuntimeError):
        return 0
    is_exact = product[0, 0] == input_count * MAX_INT8 * MAX_INT8
    return MAX_INT8 if is_exact else MAX_7_BIT_WEIGHT
