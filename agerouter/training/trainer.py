"""The training loop of classifiers and adapters, with checkpoints from which it resumes."""

import functools
import io
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agerouter.cache import (
    delete_cached,
    get_cache_directory,
    read_cached,
    require_cached,
    write_cached,
)
from agerouter.engines.base import Engine
from agerouter.errors import ModelError
from agerouter.progress import track_progress
from agerouter.runtime.backend import get_backend
from agerouter.runtime.lora import Adapter, LayerShapes
from agerouter.runtime.weights import WeightStore
from agerouter.storage import compute_digest
from agerouter.types.lora import LoraConfig

log = logging.getLogger(__name__)

WARMUP_FRACTION = 0.08  # of the steps
MAX_GRADIENT_NORM = 1.0
CHECKPOINT_INTERVAL_SECONDS = 30
# The fields of LoraConfig that apply after training, so that no checkpoint depends on them.
POST_TRAINING_FIELDS = {"dev_clips", "strength", "long_strength"}

# Yields the terms of a step's loss, given the step's index and a generator seeded by that index.
type LossFunction = Callable[[int, np.random.Generator], Iterator[Tensor]]
type AdapterLossFunction = Callable[[WeightStore, int, np.random.Generator], Iterator[Tensor]]


class Trainer:
    """Runs optimiser steps with a linear warm-up and decay of the learning rate.

    Args:
        tensors: All tensors that training changes.
        optimizer: The optimiser, whose default learning rate is the schedule's peak.
        checkpoint_path: The cache entry to save to, and to resume from if it exists.
        step_count: The number of steps in the whole run.
        seed: Seeds each step's random generator, together with the step's index.
        dtype: The type that the model computes in. float16 enables loss scaling.

    Attributes:
        step: The number of completed steps.
        extra_state: The caller's values, which are saved and restored with the checkpoint.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        optimizer: torch.optim.Optimizer,
        checkpoint_path: Path,
        *,
        step_count: int,
        seed: int,
        dtype: torch.dtype,
    ) -> None:
        self.step = 0
        self.extra_state: dict[str, Any] = {}
        self._tensors = list(tensors)
        self._optimizer = optimizer
        self._checkpoint_path = checkpoint_path
        self._step_count = step_count
        self._seed = seed
        backend = get_backend(tensors[0].device)
        self._scaler = torch.amp.GradScaler(backend.name, enabled=dtype == torch.float16)
        checkpoint = read_cached(checkpoint_path)
        if checkpoint:
            self._load_checkpoint(checkpoint)
            log.info("resuming after step %d of %d", self.step, step_count)

    def train_until(
        self, compute_losses: LossFunction, end_step: int, label: str
    ) -> Iterator[float]:
        """Train until `end_step` steps are complete, and yield each step's loss.

        Checkpoints are saved periodically, but not after the last step: the caller saves that
        one once it has stored its own results. `label` names the progress bar.
        """
        start_step = self.step
        start_time = time.monotonic()
        checkpoint_time = start_time
        for _ in track_progress(range(start_step, end_step), label, self._step_count, start_step):
            yield self.train_step(compute_losses)
            elapsed_seconds = time.monotonic() - checkpoint_time
            if self.step < end_step and elapsed_seconds > CHECKPOINT_INTERVAL_SECONDS:
                self.save_checkpoint()
                checkpoint_time = time.monotonic()
                seconds_per_step = (checkpoint_time - start_time) / (self.step - start_step)
                remaining_seconds = seconds_per_step * (self._step_count - self.step)
                if not sys.stderr.isatty():  # in a terminal, the progress bar shows it
                    remaining_minutes = math.ceil(remaining_seconds / 60)
                    log.info("%s: about %d min of training left", label, remaining_minutes)

    def train_step(self, compute_losses: LossFunction) -> float:
        """Run one optimiser step, and return its loss.

        Raises:
            ModelError: The loss or the gradient is not finite. No tensor has been changed.
        """
        total_loss = 0.0
        for loss in compute_losses(self.step, np.random.default_rng([self._seed, self.step])):
            self._scaler.scale(loss).backward()
            total_loss += loss.item()
        self._scaler.unscale_(self._optimizer)
        gradient_norm = torch.nn.utils.clip_grad_norm_(self._tensors, MAX_GRADIENT_NORM)
        # In float16 a gradient may overflow, and the scaler then skips the step.
        is_gradient_valid = self._scaler.is_enabled() or gradient_norm.isfinite()
        if not (math.isfinite(total_loss) and is_gradient_valid):
            raise ModelError(f"training diverged at step {self.step + 1}; lower the learning rate")
        self._optimizer.param_groups[0]["lr"] = self._compute_learning_rate()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self.step += 1
        return total_loss

    def save_checkpoint(self) -> None:
        """Write the tensors, the optimiser's state and `extra_state` to the cache."""
        state = {
            "step": self.step,
            "weights": self._tensors,
            "optimiser": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }
        buffer = io.BytesIO()
        torch.save(self.extra_state | state, buffer)
        write_cached(self._checkpoint_path, buffer.getvalue())

    @torch.no_grad()
    def _load_checkpoint(self, content: bytes) -> None:
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        for tensor, saved_tensor in zip(self._tensors, state.pop("weights"), strict=True):
            tensor.copy_(saved_tensor)
        self._optimizer.load_state_dict(state.pop("optimiser"))
        self._scaler.load_state_dict(state.pop("scaler"))
        self.step = state.pop("step")
        self.extra_state = state

    def _compute_learning_rate(self) -> float:
        warmup_factor = (self.step + 1) / (WARMUP_FRACTION * self._step_count)
        decay_factor = 1 - self.step / self._step_count
        return self._optimizer.defaults["lr"] * min(warmup_factor, decay_factor)


def get_checkpoint_directory(
    cache_version: str, engine: Engine, lora_config: LoraConfig, data_key: object
) -> Path:
    """Return a cache directory that is named by everything that a run's checkpoints depend on.

    Args:
        cache_version: The name and version of the training method.
        engine: The base model.
        lora_config: The training settings.
        data_key: A JSON-like value that identifies the training data.
    """
    model_key = [engine.settings[name] for name in ("weights", "device", "precision")]
    config_key = lora_config.model_dump(exclude=POST_TRAINING_FIELDS)
    run_digest = compute_digest(cache_version, model_key, config_key, data_key)
    return get_cache_directory(f"training/{run_digest[:24]}")


def train_epochs(
    engine: Engine,
    shapes: LayerShapes,
    lora_config: LoraConfig,
    steps_per_epoch: int,
    compute_losses: AdapterLossFunction,
    checkpoint_directory: Path,
    initial_adapter: Adapter | None = None,
) -> Iterator[Adapter]:
    """Train a LoRA adapter in float32, while the model computes in its backend's float type.

    Args:
        engine: The base model.
        shapes: The layers to adapt.
        lora_config: The training settings.
        steps_per_epoch: The number of optimiser steps in an epoch.
        compute_losses: Yields a step's loss terms, given the adapted weights.
        checkpoint_directory: Holds the checkpoints. Completed steps are not repeated.
        initial_adapter: The adapter to continue from, if any.

    Yields:
        The adapter after each epoch, with `strength` applied.

    Raises:
        ModelError: Training diverged.
    """
    checkpoint_path = checkpoint_directory / "checkpoint.pt"
    epoch_count = lora_config.epochs
    epoch_paths = [checkpoint_directory / f"epoch-{index + 1}" for index in range(epoch_count)]

    def create_trainer() -> tuple[Adapter, Trainer]:
        adapter = Adapter.create_untrained(
            shapes, lora_config.rank, lora_config.seed, engine.device
        )
        trained_names = list(adapter.weights)  # `initial_adapter` may have other layers too
        if initial_adapter:
            for name, weight in initial_adapter.weights.items():
                adapter.weights[name] = weight.to(engine.device, copy=True)
        parameters = [adapter.weights[name].requires_grad_() for name in trained_names]
        trainer = Trainer(
            parameters,
            torch.optim.AdamW(parameters, lora_config.learning_rate),
            checkpoint_path,
            step_count=steps_per_epoch * epoch_count,
            seed=lora_config.seed,
            dtype=engine.backend.float_dtype,
        )
        return adapter, trainer

    adapter, trainer = create_trainer()
    completed_paths = epoch_paths[: trainer.step // steps_per_epoch]
    if not all(map(read_cached, completed_paths)):
        delete_cached(checkpoint_path)  # a lost epoch can be recomputed only from the first step
        adapter, trainer = create_trainer()
    get_base_weights = functools.cache(engine.get_trainable_weights)

    def compute_adapted_losses(step: int, rng: np.random.Generator) -> Iterator[Tensor]:
        return compute_losses(get_base_weights().apply_adapter(adapter), step, rng)

    for epoch, epoch_path in enumerate(epoch_paths, 1):
        end_step = epoch * steps_per_epoch
        if trainer.step < end_step:
            label = f"epoch {epoch} of {epoch_count}"
            for loss in trainer.train_until(compute_adapted_losses, end_step, label):
                log.debug("step %d: loss %.3f", trainer.step, loss)
            write_cached(epoch_path, adapter.to_bytes())
            trainer.save_checkpoint()
        epoch_adapter = Adapter.from_bytes(require_cached(epoch_path))
        yield epoch_adapter.scale_weights(lora_config.strength)
