"""What a recogniser retains of a speaker's speech, to decode their subsequent speech with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class DecodingContext:
    """The state of one route's model after some of one speaker's speech. It is never modified.

    Attributes:
        tensors: The engine's own tensors, by name; empty before the speaker's first speech.
    """

    tensors: Mapping[str, Any] = field(default_factory=dict)

    @property
    def byte_count(self) -> int:
        """The memory that the tensors occupy."""
        return sum(tensor.nbytes for tensor in self.tensors.values())


EMPTY_CONTEXT = DecodingContext()
