"""The CPU and CUDA backends. Networks and searches ask a backend, and check no device."""

import abc
import functools
import logging
import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agerouter.errors import ModelError
from agerouter.runtime.int8 import MAX_INT8, get_int8_weight_limit
from agerouter.runtime.linear import FloatLinear, Int8Linear, LinearLayer

log = logging.getLogger(__name__)

MIN_BFLOAT16_COMPUTE_CAPABILITY = 8

type SearchStep = Callable[[], None]


class BatchLimits(NamedTuple):
    """The seconds of audio that a batch of some task may hold, on each kind of device."""

    cpu_seconds: float
    gpu_seconds: float


class Backend(abc.ABC):
    """How models are computed on one device.

    Attributes:
        device: The torch device.
        is_accelerator: Whether the device is separate from the host's cores.
        uses_static_shapes: Whether a batch is padded to one of a few shapes, which it keeps to the
            end of its search. Otherwise each clip has its exact length, and finished rows are
            removed.
        steps_per_sync: The number of search steps between two checks for the end of the search.
        concurrency_factor: The multiplier of the number of recordings in progress at once.
    """

    is_accelerator: bool
    uses_static_shapes: bool
    steps_per_sync: int
    concurrency_factor: int

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def name(self) -> str:
        """The kind of device, "cpu" or "cuda"."""
        return self.device.type

    @property
    def float_dtype(self) -> torch.dtype:
        """The narrowest float that the device multiplies natively; emulated bfloat16 is slow."""
        return torch.float32 if _is_float32_forced() else self._get_native_float_dtype()

    @property
    def inference_dtype(self) -> torch.dtype:
        """The dtype of the weights of linear layers, when nothing is trained."""
        return self.float_dtype

    def describe_precision(self, dtype: torch.dtype) -> str:
        """Return the name of the precision of `dtype` weights, for reports and cache keys."""
        return str(dtype).removeprefix("torch.")

    def create_linear(
        self, weight: Tensor, bias: Tensor | None, scales: Tensor | None, dtype: torch.dtype
    ) -> LinearLayer:
        """Create a linear layer on the device.

        Args:
            weight: A matrix with the shape (outputs, inputs).
            bias: The bias, if the layer has one.
            scales: The scale of each output, if `weight` is quantized already.
            dtype: The dtype in which the layer stores its weight.
        """
        return FloatLinear(weight.to(self.device, dtype), bias)

    def pad_batch[Row](self, rows: list[Row]) -> list[Row]:
        """With static shapes, repeat the first row until the batch size is a power of two.

        This limits the number of shapes, as the kernels are prepared again for each.
        """
        if not self.uses_static_shapes:
            return rows
        padded_size = 1 << (len(rows) - 1).bit_length()
        return rows + rows[:1] * (padded_size - len(rows))

    def pad_length(self, length: int, multiple: int) -> int:
        """With static shapes, round `length` up to a multiple of `multiple`."""
        return length + -length % multiple if self.uses_static_shapes else length

    @abc.abstractmethod
    def capture_graph(self, step: SearchStep) -> SearchStep:
        """Return a function with the effect of `step` that is cheap to call repeatedly.

        `step` must keep its tensors' shapes, change them in place and read none on the host.
        """

    @abc.abstractmethod
    def get_max_batch_seconds(self, limits: BatchLimits) -> float:
        """Return the one of `limits` that applies to this device."""

    @abc.abstractmethod
    def get_variable_shape_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype for attention and convolution over any length, in a `dtype` model."""

    @abc.abstractmethod
    def has_fast_fused_attention(self, dtype: torch.dtype) -> bool:
        """Return whether torch's fused attention in `dtype` is faster than a loop over heads."""

    @abc.abstractmethod
    def get_hardware_name(self) -> str:
        """Return "cpu", or the product name of the GPU."""

    @abc.abstractmethod
    def fork_rng(self) -> AbstractContextManager[object]:
        """Return a context manager that restores the host's and the device's random state."""

    @abc.abstractmethod
    def bind_thread(self) -> None:
        """Make the device the default of the calling thread."""

    @abc.abstractmethod
    def _get_native_float_dtype(self) -> torch.dtype: ...


class CpuBackend(Backend):
    """Computes each clip at its exact length, with int8 weights where the CPU supports them."""

    is_accelerator = False
    uses_static_shapes = False
    steps_per_sync = 1
    concurrency_factor = 1

    @property
    def inference_dtype(self) -> torch.dtype:
        if not _is_float32_forced() and get_int8_weight_limit():
            return torch.int8
        return self.float_dtype

    def describe_precision(self, dtype: torch.dtype) -> str:
        if dtype == torch.int8 and get_int8_weight_limit() < MAX_INT8:
            return "int8 with 7-bit weights"
        return super().describe_precision(dtype)

    def create_linear(
        self, weight: Tensor, bias: Tensor | None, scales: Tensor | None, dtype: torch.dtype
    ) -> LinearLayer:
        if dtype != torch.int8:
            return super().create_linear(weight, bias, scales, dtype)
        if scales is None:
            return Int8Linear.from_float(weight, bias)
        return Int8Linear(weight, scales, bias)

    def capture_graph(self, step: SearchStep) -> SearchStep:
        return step

    def get_max_batch_seconds(self, limits: BatchLimits) -> float:
        return limits.cpu_seconds

    def get_variable_shape_dtype(self, dtype: torch.dtype) -> torch.dtype:
        # bfloat16 kernels are compiled for each length, which costs more time than they save.
        return torch.float32

    def has_fast_fused_attention(self, dtype: torch.dtype) -> bool:
        return dtype != torch.bfloat16  # in which the loop is twice as fast

    def get_hardware_name(self) -> str:
        return "cpu"

    def fork_rng(self) -> AbstractContextManager[object]:
        return torch.random.fork_rng([])

    def bind_thread(self) -> None:
        pass

    def _get_native_float_dtype(self) -> torch.dtype:
        return torch.bfloat16 if _has_native_bfloat16() else torch.float32


class CudaBackend(Backend):
    """Computes padded batches in half precision, and replays search steps as CUDA graphs."""

    is_accelerator = True
    uses_static_shapes = True
    steps_per_sync = 8
    concurrency_factor = 4

    def capture_graph(self, step: SearchStep) -> SearchStep:
        """Run `step` directly on the first call, capture it on the second, and then replay it."""
        graph = torch.cuda.CUDAGraph()
        call_count = 0

        def run_step() -> None:
            nonlocal call_count
            call_count += 1
            if call_count == 1:
                step()
                return
            if call_count == 2:
                self._record_graph(graph, step)
            graph.replay()

        return run_step

    def get_max_batch_seconds(self, limits: BatchLimits) -> float:
        return limits.gpu_seconds

    def get_variable_shape_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def has_fast_fused_attention(self, dtype: torch.dtype) -> bool:
        return True

    def get_hardware_name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def fork_rng(self) -> AbstractContextManager[object]:
        return torch.random.fork_rng([self.device])

    def bind_thread(self) -> None:
        torch.cuda.set_device(self.device)

    def _get_native_float_dtype(self) -> torch.dtype:
        major_version, _ = torch.cuda.get_device_capability(self.device)
        return torch.bfloat16 if major_version >= MIN_BFLOAT16_COMPUTE_CAPABILITY else torch.float16

    @functools.cached_property
    def _capture_resources(self) -> tuple[torch.cuda.Stream, Any]:
        """The stream and the memory pool that all graphs of the device are captured with."""
        return torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle()

    def _record_graph(self, graph: torch.cuda.CUDAGraph, step: SearchStep) -> None:
        stream, memory_pool = self._capture_resources
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            graph.capture_begin(memory_pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        self._latest_graph = graph  # the pool is freed when none of its graphs is referenced


@functools.cache
def get_backend(device: torch.device) -> Backend:
    """Return the backend of `device`, which is not checked for availability."""
    return CudaBackend(device) if device.type == "cuda" else CpuBackend(device)


def select_backend(device_name: str = "auto") -> Backend:
    """Return the backend for a device that the user names.

    Args:
        device_name: "cpu", "cuda", "cuda:N", or "auto" for a usable GPU and otherwise the CPU.

    Raises:
        ModelError: `device_name` is invalid, or names a GPU that is absent or unusable.
    """
    device_name = device_name.lower()
    if device_name == "auto":
        device_name = "cuda" if torch.cuda.is_available() and _is_default_gpu_usable() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device_name):
        raise ModelError(f"unknown device {device_name!r}; choose from auto, cpu, cuda, cuda:N")
    device = torch.device(device_name)
    if device.type == "cpu":
        return get_backend(device)
    gpu_count = torch.cuda.device_count()
    if (device.index or 0) >= gpu_count:
        raise ModelError(
            f"device {device_name!r} was requested, but torch {torch.__version__} sees "
            f"{gpu_count} GPU(s); use --device cpu, or install torch with CUDA"
        )
    gpu_index = torch.cuda.current_device() if device.index is None else device.index
    error_message = _check_gpu(gpu_index)
    if error_message:
        raise ModelError(
            f"{error_message}; use --device cpu, or install a torch that is built for it"
        )
    return get_backend(torch.device("cuda", gpu_index))


@functools.cache
def _is_default_gpu_usable() -> bool:
    error_message = _check_gpu(torch.cuda.current_device())
    if error_message:
        log.warning("%s, so the CPU is used", error_message)
    return not error_message


def _check_gpu(gpu_index: int) -> str | None:
    """Run a kernel on the GPU, and return an error message if that fails.

    torch reports a GPU as available even if it was built without kernels for it.
    """
    try:
        torch.ones(1, device=f"cuda:{gpu_index}").add_(1).item()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        return f"torch {torch.__version__} cannot run on GPU {gpu_index} ({cause})"
    return None


def _is_float32_forced() -> bool:
    return os.environ.get("AGEROUTER_FLOAT32") == "1"


@functools.cache
def _has_native_bfloat16() -> bool:
    """Check both the CPU and oneDNN, which may have been limited to AVX2."""
    if hasattr(torch.cpu, "get_capabilities"):
        has_instructions = torch.cpu.get_capabilities().get("avx512_bf16", False)
    else:  # whisperX pins torch 2.8, which has only the private function
        has_instructions = torch.cpu._is_avx512_bf16_supported()
    return has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported()
