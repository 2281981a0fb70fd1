import torch
from hypothesis import given
from hypothesis import strategies as st

from agerouter.runtime.lora import Adapter


def make_adapter(seed, rank, layer_names=("layer",)):
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name in layer_names:
        weights[f"{name}.up"] = torch.randn(12, rank, generator=generator)
        weights[f"{name}.down"] = torch.randn(rank, 10, generator=generator)
    return Adapter(weights)


def compute_update(adapter, name="layer"):
    return adapter.weights[f"{name}.up"] @ adapter.weights[f"{name}.down"]


@given(st.integers(0, 9999), st.integers(1, 10), st.integers(1, 10))
def test_average_with_is_closest_update_of_its_own_rank(seed, rank, other_rank):
    adapter = make_adapter(seed, rank)
    other = make_adapter(seed + 1, other_rank)
    exact_mean = (compute_update(adapter) + compute_update(other)) / 2
    average = adapter.average_with(other)
    assert average.weights["layer.down"].shape == (rank, 10)
    error = torch.linalg.norm(compute_update(average) - exact_mean)
    min_error = torch.linalg.svdvals(exact_mean)[rank:].norm()
    assert abs(error - min_error) < 0.02  # the weights are rounded to float16


def test_average_with_halves_layer_that_other_lacks_and_adds_none():
    adapter = make_adapter(0, 2, ["shared", "own"])
    average = adapter.average_with(make_adapter(1, 2, ["shared", "foreign"]))
    assert sorted(average.layer_names) == ["own", "shared"]
    expected = compute_update(adapter, "own") / 2
    torch.testing.assert_close(compute_update(average, "own"), expected, atol=0.01, rtol=0)
