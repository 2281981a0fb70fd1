"""A model's weights on a backend, as layers that a network calls by name."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad

from agerouter.parallel import map_threaded
from agerouter.runtime.backend import Backend
from agerouter.runtime.int8 import Activation
from agerouter.runtime.linear import Int8Linear, LinearLayer, TrainableInt8Linear
from agerouter.runtime.lora import Adapter, StateDict

MAX_LOADING_THREADS = 4

# The checkpoint layers that each linear layer consists of. Layers with the same input, like the
# query, key and value projections of an attention, are fused into one matrix product.
type LayerFusion = Mapping[str, Sequence[str]]


class WeightStore:
    """The weights of one model. It holds no decoding state, so threads may share it.

    The states between layers are float32.

    Attributes:
        backend: The backend that holds the weights.
        dtype: The dtype of products that have no weights, like those of attention.
        shapes: The (outputs, inputs) of each linear layer of the checkpoint, before fusion.
        tensors: All tensors that belong to no linear layer, in float32.
    """

    def __init__(
        self, state: StateDict, fusion: LayerFusion, backend: Backend, dtype: torch.dtype
    ) -> None:
        """Build the layers.

        Args:
            state: The checkpoint's tensors. A layer's `.weight` may be int8 already, and then has
                `.scales`. The dict is emptied, so that each file is released once it is loaded.
            fusion: The linear layers to build.
            backend: The backend to build them on.
            dtype: The dtype of the linear layers' weights.
        """
        self.backend = backend
        self.dtype = backend.float_dtype if dtype == torch.int8 else dtype
        self._fusion = fusion
        self.shapes = {}
        linear_keys = set()
        for member_names in fusion.values():
            for name in member_names:
                self.shapes[name] = state[f"{name}.weight"].shape[:2]
                linear_keys |= {f"{name}.weight", f"{name}.bias", f"{name}.scales"}
        self.tensors = {
            key: state.pop(key).to(backend.device, torch.float32, copy=True)
            for key in state.keys() - linear_keys
        }

        def build_layer(member_names: Sequence[str]) -> LinearLayer:
            weight, bias, scales = _pop_fused_tensors(state, member_names)
            return backend.create_linear(weight, bias, scales, dtype)

        thread_count = min(MAX_LOADING_THREADS, torch.get_num_threads())
        layers = map_threaded(build_layer, fusion.values(), thread_count)
        self._linear_layers = dict(zip(fusion, layers, strict=True))

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return self.backend.device

    def apply_adapter(self, adapter: Adapter) -> "WeightStore":
        """Return a store that shares these weights, and adds `adapter` to the layers it covers."""
        store = copy.copy(self)
        store._linear_layers = dict(self._linear_layers)
        for name, member_names in self._fusion.items():
            if any(f"{member}.down" in adapter.weights for member in member_names):
                layer = copy.copy(self._linear_layers[name])
                layer.set_low_rank_update(*self._fuse_updates(adapter, member_names))
                store._linear_layers[name] = layer
        return store

    def enable_gradients(self) -> "WeightStore":
        """Return a store that shares these weights, and whose int8 layers pass gradients."""
        store = copy.copy(self)
        store._linear_layers = {
            name: TrainableInt8Linear(layer) if isinstance(layer, Int8Linear) else layer
            for name, layer in self._linear_layers.items()
        }
        return store

    def apply_linear(
        self, name: str, states: Tensor, activation: Activation | None = None
    ) -> Tensor:
        """Apply `activation`, if any, and then the linear layer `name` to the last dimension."""
        outputs = self._linear_layers[name](states.flatten(0, -2), activation)
        return outputs.view(*states.shape[:-1], -1)

    def apply_layer_norm(self, name: str, states: Tensor) -> Tensor:
        """Apply the layer normalization `name` to the last dimension of `states`."""
        weight = self.tensors[f"{name}.weight"]
        return layer_norm(states, weight.shape, weight, self.tensors[f"{name}.bias"])

    def _fuse_updates(self, adapter: Adapter, member_names: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return `down` and `up` of a fused layer. `up` has one diagonal block for each member."""
        down_keys = [f"{name}.down" for name in member_names]
        down = torch.cat([adapter.weights[key] for key in down_keys if key in adapter.weights])
        up_blocks = []
        left_padding = 0
        for name in member_names:
            empty_block = down.new_zeros(self.shapes[name][0], 0)
            up = adapter.weights.get(f"{name}.up", empty_block)
            rank = up.shape[1]
            right_padding = len(down) - left_padding - rank
            up_blocks.append(pad(up, (left_padding, right_padding)))
            left_padding += rank
        return down, torch.cat(up_blocks)


def _pop_fused_tensors(
    state: StateDict, member_names: Sequence[str]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Remove the layers `member_names` from `state`; return their joint weight, bias and scales."""
    weights = [state.pop(f"{name}.weight").flatten(1) for name in member_names]
    fused_weight = torch.cat(weights) if len(weights) > 1 else weights[0]
    bias = None
    if any(f"{name}.bias" in state for name in member_names):
        biases = [
            state.pop(f"{name}.bias", torch.zeros(len(weight)))
            for name, weight in zip(member_names, weights, strict=True)
        ]
        bias = torch.cat(biases)
    scales = None
    if fused_weight.dtype == torch.int8:
        scales = torch.cat([state.pop(f"{name}.scales") for name in member_names])
    return fused_weight, bias, scales
