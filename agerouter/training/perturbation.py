"""Vary the voice and the channel of training audio, without changing its words."""

from dataclasses import dataclass

import numpy as np

from agerouter.audio.augment import (
    change_tempo,
    shift_voice,
    simulate_channel,
    simulate_field_recording,
)
from agerouter.audio.samples import change_speed, limit_peak
from agerouter.types.age import AgeGroup
from agerouter.types.span import Samples

VOICE_PERTURBATION_PROBABILITY = 0.7  # that a replayed clip imitates the route's group
SPEED_PERTURBATION_PROBABILITY = 0.5
SPEED_RANGE = (0.9, 1.1)
ELDERLY_DURATION_FACTORS = (1.05, 1.35)
CHANNEL_SIMULATION_PROBABILITY = 0.4


@dataclass(frozen=True)
class Perturbation:
    """How the audio of a training clip is varied.

    Attributes:
        imitated_group: The group whose voice it usually imitates, so that the adapter learns that
            voice and not the group's one corpus.
        degraded_fraction: The probability of babble, clipping and a codec.
    """

    imitated_group: AgeGroup | None = None
    degraded_fraction: float = 0.0

    def perturb_audio(
        self, samples: Samples, sex: str | None, max_stretch: float, rng: np.random.Generator
    ) -> Samples:
        """Vary the voice or the speed, the channel and the gain.

        Args:
            samples: Speech of one speaker.
            sex: That speaker's.
            max_stretch: The limit of the factor by which the duration grows.
            rng: The source of all randomness.
        """
        can_imitate = self.imitated_group and max_stretch > max(ELDERLY_DURATION_FACTORS)
        if can_imitate and rng.random() < VOICE_PERTURBATION_PROBABILITY:
            samples = self._imitate_group(samples, sex, rng)
        elif rng.random() < SPEED_PERTURBATION_PROBABILITY:
            min_speed, max_speed = SPEED_RANGE
            samples = change_speed(samples, rng.uniform(max(min_speed, 1 / max_stretch), max_speed))
        if rng.random() < CHANNEL_SIMULATION_PROBABILITY:
            samples = simulate_channel(samples, rng)
        if self.degraded_fraction and rng.random() < self.degraded_fraction:
            samples = simulate_field_recording(samples, rng)
        gain = 10 ** rng.uniform(-0.6, 0.15)
        return limit_peak(samples * gain)

    def _imitate_group(
        self, samples: Samples, sex: str | None, rng: np.random.Generator
    ) -> Samples:
        if self.imitated_group == AgeGroup.ELDERLY:
            return change_tempo(samples, rng.uniform(*ELDERLY_DURATION_FACTORS))
        if sex == "male":
            return shift_voice(samples, rng.uniform(1.6, 2.0), rng.uniform(1.2, 1.4))
        return shift_voice(samples, rng.uniform(1.1, 1.45), rng.uniform(1.08, 1.28))
