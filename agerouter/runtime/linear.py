"""Linear layers in floating point and in int8, each with an optional low-rank update."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear

from agerouter.runtime.int8 import (
    Activation,
    create_int8_multiplier,
    get_int8_weight_limit,
    quantize_inputs,
    quantize_rows,
)


class LinearLayer(Protocol):
    """A linear layer that a backend creates."""

    def set_low_rank_update(self, down: Tensor, up: Tensor) -> None:
        """Make the layer compute as if `up @ down` were added to its weight."""

    def __call__(self, rows: Tensor, activation: Activation | None) -> Tensor:
        """Apply `activation`, if any, and then the layer to the matrix `rows`."""


class FloatLinear:
    """A linear layer that computes in the dtype of its weight, and passes gradients."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = None if bias is None else bias.to(weight)
        self._low_rank: tuple[Tensor, Tensor] | None = None

    def set_low_rank_update(self, down: Tensor, up: Tensor) -> None:
        self._low_rank = (down.to(self._weight), up.to(self._weight))

    def __call__(self, rows: Tensor, activation: Activation | None) -> Tensor:
        if activation:
            rows = activation(rows)
        rows = rows.to(self._weight.dtype)
        outputs = linear(rows, self._weight, self._bias)
        return _add_low_rank_update(outputs, rows, self._low_rank)


class Int8Linear:
    """A linear layer in int8. Integer sums are exact, so a row's output is equal in any batch."""

    def __init__(self, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> None:
        self._multiply = create_int8_multiplier(weight, scales.flatten())
        self._bias = bias
        self._low_rank: tuple[Int8Linear, Int8Linear] | None = None

    @classmethod
    def from_float(cls, weight: Tensor, bias: Tensor | None = None) -> "Int8Linear":
        """Quantize the float matrix `weight`, and create its layer."""
        values, scales = quantize_rows(weight, get_int8_weight_limit())
        return cls(values, scales, bias)

    def set_low_rank_update(self, down: Tensor, up: Tensor) -> None:
        # Normalizing the ranks prevents a weak one from being rounded to 0 next to a strong one.
        norms = down.norm(dim=1).clamp(min=1e-12)
        self._low_rank = (self.from_float(down / norms[:, None]), self.from_float(up * norms))

    def __call__(self, rows: Tensor, activation: Activation | None) -> Tensor:
        rows, scales = quantize_inputs(rows.float(), activation)
        outputs = self._multiply(rows)
        if self._low_rank:
            down, up = self._low_rank
            low_rank_rows, low_rank_scales = quantize_inputs(down._multiply(rows))
            outputs.addcmul_(up._multiply(low_rank_rows), low_rank_scales)
        if self._bias is None:
            return outputs.mul_(scales)
        return torch.addcmul(self._bias, outputs, scales, out=outputs)

    def transpose(self, input_count: int) -> "Int8Linear":
        """Return the layer of the transposed weight, without bias or low-rank update."""
        identity, scales = quantize_inputs(torch.eye(input_count))
        return self.from_float(self._multiply(identity).mul_(scales))


class TrainableInt8Linear:
    """Passes gradients through a frozen `Int8Linear`, also in int8. Its update is in float32.

    Args:
        layer: The layer, without a low-rank update. Its weight is shared.
    """

    def __init__(self, layer: Int8Linear) -> None:
        self._layer = layer
        self._get_transpose = functools.cache(layer.transpose)  # only if a gradient needs it
        self._low_rank: tuple[Tensor, Tensor] | None = None

    def set_low_rank_update(self, down: Tensor, up: Tensor) -> None:
        self._low_rank = (down, up)

    def __call__(self, rows: Tensor, activation: Activation | None) -> Tensor:
        if activation:
            rows = activation(rows)
        outputs = _Int8Product.apply(rows, self._layer, self._get_transpose)
        return _add_low_rank_update(outputs, rows, self._low_rank)


class _Int8Product(torch.autograd.Function):
    """An `Int8Linear` whose gradient ignores the rounding of its input."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, layer: Int8Linear, get_transpose: Callable[[int], Int8Linear]
    ) -> Tensor:
        context.get_transpose = functools.partial(get_transpose, rows.shape[1])
        return layer(rows, None)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.get_transpose()(gradients[0], None), None, None


def _add_low_rank_update(
    outputs: Tensor, rows: Tensor, low_rank: tuple[Tensor, Tensor] | None
) -> Tensor:
    """Add the product of `rows` with the matrices `low_rank`, if any, to `outputs` in place."""
    if low_rank is None:
        return outputs
    down, up = low_rank
    return outputs.addmm_(linear(rows, down), up.T)
