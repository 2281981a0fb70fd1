"""The options with which a recogniser decodes a chunk."""

import math
from collections.abc import Mapping, Set
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from agerouter.errors import AgeRouterError, format_validation_error

Task = Literal["transcribe", "translate"]

SAMPLING_SEED = 0  # fixed, so that the same audio gives the same text
NON_SPEECH_TOKENS = -1  # in `suppress_tokens`: all symbols that annotate sounds
MIN_VOCABULARY_SIZE = 51864  # of the Whisper models
DEFAULT_BEAM_SIZE = 5  # as in the `whisper` command
# The options that say what to decode. All others configure Whisper's search.
CONTENT_OPTION_NAMES = frozenset(
    {"task", "initial_prompt", "hotwords", "word_timestamps", "carry_initial_prompt"}
)

TokenId = Annotated[int, Field(ge=NON_SPEECH_TOKENS, lt=MIN_VOCABULARY_SIZE)]


class DecodingOptions(BaseModel):
    """The options of `whisper.transcribe`, under its names, and faster-whisper's `hotwords`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    task: Task = "transcribe"
    temperature: float = Field(default=0.0, ge=0, le=1)
    beam_size: int | None = Field(default=None, ge=1, le=32)
    best_of: int | None = Field(default=None, ge=1, le=32)
    initial_prompt: str | None = None
    hotwords: str | None = None  # names and terms to boost
    word_timestamps: bool = False
    condition_on_previous_text: bool = False
    logprob_threshold: float | None = -1.0
    no_speech_threshold: float | None = 0.6
    # Text with a higher compression ratio counts as a repetition loop.
    compression_ratio_threshold: float | None = Field(default=2.4, gt=0)
    temperature_increment_on_fallback: float | None = Field(default=0.2, ge=0.05)
    hallucination_silence_threshold: float | None = Field(default=None, ge=0)  # seconds
    patience: float | None = Field(default=None, gt=0, le=10)
    length_penalty: float | None = Field(default=None, ge=0, le=1)
    suppress_tokens: tuple[TokenId, ...] = (NON_SPEECH_TOKENS,)
    carry_initial_prompt: bool = True  # if False, only a recording's first chunk is prompted

    @model_validator(mode="before")
    @classmethod
    def _add_implied_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Enable beam search or word timestamps if an option has no effect without them."""
        penalizes_beams = options.get("length_penalty") is not None and not options.get("best_of")
        if (options.get("patience") or penalizes_beams) and not options.get("beam_size"):
            options = options | {"beam_size": DEFAULT_BEAM_SIZE}
        if options.get("hallucination_silence_threshold") is not None:
            options = options | {"word_timestamps": True}
        return options

    @field_validator("suppress_tokens", mode="before")
    @classmethod
    def _parse_token_list(cls, tokens: object) -> object:
        if isinstance(tokens, str):
            return tokens.replace(",", " ").split()
        return tokens or ()

    @field_validator("beam_size")
    @classmethod
    def _normalize_beam_size(cls, beam_size: int | None) -> int | None:
        """Treat a single beam as greedy search."""
        return None if beam_size == 1 else beam_size

    @field_validator("initial_prompt", "hotwords")
    @classmethod
    def _escape_control_tokens(cls, prompt: str | None) -> str | None:
        """Break up text that spells a control token, like <|en|>, which the tokenizer rejects."""
        return (prompt or "").replace("<|", "< |").strip() or None

    @property
    def prompt(self) -> str:
        """The hotwords, followed by the initial prompt."""
        return " ".join(filter(None, (self.hotwords, self.initial_prompt)))

    @property
    def temperatures(self) -> list[float]:
        """The initial temperature, followed by the fallback temperatures up to 1."""
        increment = self.temperature_increment_on_fallback or math.inf
        fallback_count = int((1.001 - self.temperature) / increment)
        temperatures = [self.temperature]
        for step in range(1, fallback_count + 1):
            temperatures.append(round(self.temperature + step * increment, 3))
        return temperatures

    def list_changed_options(self, excluded_names: Set[str]) -> list[str]:
        """Return the names of the options that differ from their defaults, but `excluded_names`."""
        return list(self.model_dump(exclude_defaults=True, exclude=set(excluded_names)))


DEFAULT_DECODING = DecodingOptions()


def parse_decoding_options(options: Mapping[str, Any]) -> DecodingOptions:
    """Validate the user's decoding options.

    Args:
        options: The values by option name.

    Raises:
        AgeRouterError: An option is unknown or has an invalid value.
    """
    try:
        return DecodingOptions(**options)
    except ValidationError as error:
        option_names = ", ".join(DecodingOptions.model_fields)
        raise AgeRouterError(
            f"{format_validation_error(error)}; the options are {option_names}"
        ) from None
