"""Whisper's tokenizer, prompts and timestamp tokens."""

from whisper.audio import TOKENS_PER_SECOND
from whisper.model import ModelDimensions
from whisper.tokenizer import Tokenizer, get_tokenizer

from agerouter.types.decoding import Task

MAX_TOKEN_COUNT = 224  # of a window's text, and of the text in its prompt
MULTILINGUAL_VOCABULARY_SIZE = 51865  # the smallest, which has the next number of languages
MIN_LANGUAGE_COUNT = 99


def is_multilingual(dims: ModelDimensions) -> bool:
    """Return whether a model with `dims` has other languages than English."""
    return dims.n_vocab >= MULTILINGUAL_VOCABULARY_SIZE


def get_whisper_tokenizer(dims: ModelDimensions, language: str | None = None) -> Tokenizer:
    """Return the cached tokenizer of a model with `dims`, whose prompt specifies `language`."""
    added_language_count = max(0, dims.n_vocab - MULTILINGUAL_VOCABULARY_SIZE)
    language_count = MIN_LANGUAGE_COUNT + added_language_count
    return get_tokenizer(is_multilingual(dims), num_languages=language_count, language=language)


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the tokens of `text` after a space. A control token, like <|en|>, stays text."""
    return tokenizer.encode(f" {text}", disallowed_special=())


def build_prompt(
    dims: ModelDimensions,
    language: str,
    *,
    use_timestamps: bool,
    task: Task = "transcribe",
    prompt_text: str = "",
    previous_text: str = "",
) -> list[int]:
    """Return the tokens that precede a transcript.

    Args:
        dims: The model's sizes.
        language: The code of the audio's language.
        use_timestamps: Whether the transcript has timestamp tokens.
        task: The task, which an English-only model ignores.
        prompt_text: The user's prompt. Only its end is kept if it exceeds MAX_TOKEN_COUNT.
        previous_text: The preceding transcript, whose end fills the tokens that remain.
    """
    tokenizer = get_whisper_tokenizer(dims, language)
    max_context_count = MAX_TOKEN_COUNT - 1  # one is needed for sot_prev
    context_tokens = []
    if prompt_text:
        context_tokens = encode_text(tokenizer, prompt_text)[-max_context_count:]
    if previous_text:
        previous_tokens = encode_text(tokenizer, previous_text)
        excess_count = len(context_tokens) + len(previous_tokens) - max_context_count
        context_tokens += previous_tokens[max(0, excess_count) :]
    prompt = [tokenizer.sot_prev, *context_tokens] if context_tokens else []
    prompt += tokenizer.sot_sequence
    if task == "translate" and is_multilingual(dims):
        prompt[-1] = tokenizer.translate
    if not use_timestamps:
        prompt.append(tokenizer.no_timestamps)
    return prompt


def decode_timestamp(tokenizer: Tokenizer, token: int) -> float:
    """Return the seconds that the timestamp `token` represents."""
    return (token - tokenizer.timestamp_begin) / TOKENS_PER_SECOND
