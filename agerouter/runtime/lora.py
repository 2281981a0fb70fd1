"""LoRA adapters: low-rank updates to the linear layers of a model."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor

type StateDict = dict[str, Tensor]
type LayerShapes = Mapping[str, Sequence[int]]  # (outputs, inputs) by the name of a linear layer


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter.

    Attributes:
        weights: Two matrices for each adapted layer `name`, whose weight W becomes
            `W + weights["name.up"] @ weights["name.down"]`.
    """

    weights: StateDict

    @classmethod
    def create_untrained(
        cls, shapes: LayerShapes, rank: int, seed: int, device: torch.device
    ) -> "Adapter":
        """Create an adapter that has no effect yet: `down` is random and `up` is zero.

        Args:
            shapes: The layers to adapt.
            rank: The rank of each update.
            seed: The seed of the random matrices, which are equal on every device.
            device: The device of the result.
        """
        generator = torch.Generator().manual_seed(seed)
        weights = {}
        for name, (output_count, input_count) in shapes.items():
            down = torch.randn(rank, input_count, generator=generator) / input_count**0.5
            weights[f"{name}.down"] = down.to(device)
            weights[f"{name}.up"] = torch.zeros(output_count, rank).to(device)
        return cls(weights)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Adapter":
        """Deserialize the result of `to_bytes`, into float32."""
        stored_weights = safetensors.torch.load(content)
        return cls({name: weight.float() for name, weight in stored_weights.items()})

    def to_bytes(self) -> bytes:
        """Serialize the weights as safetensors, in float16."""
        stored_weights = {key: weight.detach().half().cpu() for key, weight in self.weights.items()}
        return safetensors.torch.save(stored_weights)

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 of the serialized weights. It is cached, so read it only after training."""
        return hashlib.sha256(self.to_bytes()).hexdigest()

    @property
    def layer_names(self) -> list[str]:
        """The names of the adapted layers."""
        return [key.removesuffix(".up") for key in self.weights if key.endswith(".up")]

    def scale_weights(self, strength: float) -> "Adapter":
        """Return this adapter with its update multiplied by `strength`.

        The result is rounded to float16, so that validation measures the weights that are stored.
        """
        weights = dict(self.weights)
        for name in self.layer_names:
            weights[f"{name}.up"] = weights[f"{name}.up"] * strength
        return Adapter.from_bytes(Adapter(weights).to_bytes())

    def average_with(self, other: "Adapter") -> "Adapter":
        """Return the mean of both updates, with this adapter's layers and rank.

        The exact mean has the sum of their ranks, so its smallest singular values are dropped.
        """
        weights = {}
        for name in self.layer_names:
            adapters = [adapter for adapter in (self, other) if f"{name}.up" in adapter.weights]
            up = torch.cat([adapter.weights[f"{name}.up"] for adapter in adapters], dim=1) / 2
            down = torch.cat([adapter.weights[f"{name}.down"] for adapter in adapters])
            basis, triangular = torch.linalg.qr(up)
            left, singular_values, right = torch.linalg.svd(triangular @ down, full_matrices=False)
            rank = len(self.weights[f"{name}.down"])
            weights[f"{name}.up"] = (basis @ left[:, :rank] * singular_values[:rank]).contiguous()
            weights[f"{name}.down"] = right[:rank].contiguous()
        return Adapter.from_bytes(Adapter(weights).to_bytes())

    def merge_into(self, state: StateDict) -> None:
        """Add the update to the checkpoint weights `state` in place, for export."""
        for name in self.layer_names:
            update = self.weights[f"{name}.up"] @ self.weights[f"{name}.down"]
            weight = state[f"{name}.weight"]
            weight += update.view_as(weight)
