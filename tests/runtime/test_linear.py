"""Gradients through int8 layers."""

import pytest
import torch
from torch.nn.functional import silu

from agerouter.runtime.int8 import get_int8_weight_limit
from agerouter.runtime.linear import FloatLinear, Int8Linear, TrainableInt8Linear


@pytest.mark.skipif(not get_int8_weight_limit(), reason="needs a processor with AVX2")
@pytest.mark.parametrize("activation", [None, silu])
def test_trainable_int8_linear_output_and_gradients_approximate_float(activation):
    generator = torch.Generator().manual_seed(0)
    shapes = [(96, 64), (96,), (20, 64), (4, 64), (96, 4), (20, 96)]
    weight, bias, rows, down, up, output_gradient = (
        torch.randn(shape, generator=generator) for shape in shapes
    )
    inputs = [tensor.requires_grad_() for tensor in (rows, down.div_(8), up)]

    def compute_results(layer):
        layer.set_low_rank_update(down, up)
        outputs = layer(rows, activation)
        return [outputs, *torch.autograd.grad(outputs, inputs, output_gradient)]

    actual_results = compute_results(TrainableInt8Linear(Int8Linear.from_float(weight, bias)))
    expected_results = compute_results(FloatLinear(weight, bias))
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert (actual - expected).norm() < 0.03 * expected.norm()
