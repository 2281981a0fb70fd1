"""The options of the `whisper` command, with its spelling and its syntax for values."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import BadParameter, Option

from agerouter.types.decoding import DEFAULT_DECODING, NON_SPEECH_TOKENS

FILES_PANEL = "Files, as in whisper"
DECODING_PANEL = "Decoding, as in whisper"
# These are examples, because importing the registry would delay the help by 30 ms.
OUTPUT_FORMAT_HELP = "txt, vtt, srt, tsv or json; all for those; rttm, cha, eaf, textgrid or csv."

# Typer treats any parameter annotated as bool as a flag, but these options take True or False.
ExplicitBool = Any


def _parse_bool(value: object) -> bool:
    text = str(value).lower()
    if text not in ("true", "false"):
        raise BadParameter(f"{value!r} is neither True nor False; give one after the option")
    return text == "true"


def _parse_optional_count(value: object) -> int | None:
    text = str(value).lower()
    if text == "none":
        return None
    if not text.isdecimal() or int(text) < 1:
        raise BadParameter(f"{value!r} is neither a positive integer nor None")
    return int(text)


def _parse_optional_float(value: str) -> float | None:
    return None if str(value).lower() == "none" else float(value)


class ValueSyntax(NamedTuple):
    """How an option's value is parsed, and shown in the help. None selects Typer's default."""

    parser: Callable[[str], Any] | None = None
    metavar: str | None = None


DEFAULT_SYNTAX = ValueSyntax()
BOOL_SYNTAX = ValueSyntax(_parse_bool, "True|False")
COUNT_SYNTAX = ValueSyntax(_parse_optional_count, "N")
FLOAT_SYNTAX = ValueSyntax(_parse_optional_float, "X|None")


def _create_file_option(*names: str, help: str, syntax: ValueSyntax = DEFAULT_SYNTAX) -> Any:
    return Option(*names, help=help, rich_help_panel=FILES_PANEL, **syntax._asdict())


def _create_decoding_option(*names: str, help: str, syntax: ValueSyntax = DEFAULT_SYNTAX) -> Any:
    return Option(*names, help=help, rich_help_panel=DECODING_PANEL, **syntax._asdict())


OutputDirectory = Annotated[
    Path | None, _create_file_option("--output_dir", "-o", help="Write files to this directory.")
]
OutputFormat = Annotated[
    str | None,
    _create_file_option("--output_format", "-f", help=OUTPUT_FORMAT_HELP),
]
SkipExisting = Annotated[
    bool, _create_file_option("--skip_existing", help="Skip audio whose files are up to date.")
]
Overwrite = Annotated[
    bool,
    _create_file_option(
        "--overwrite",
        help="Also replace files that agerouter did not write, or that have been edited.",
    ),
]
Verbose = Annotated[
    ExplicitBool,
    _create_file_option("--verbose", help="Print each transcript.", syntax=BOOL_SYNTAX),
]
HighlightWords = Annotated[
    ExplicitBool,
    _create_file_option(
        "--highlight_words", help="Underline each word when spoken.", syntax=BOOL_SYNTAX
    ),
]
MaxLineWidth = Annotated[
    int | None,
    _create_file_option("--max_line_width", help="Characters in a line.", syntax=COUNT_SYNTAX),
]
MaxLineCount = Annotated[
    int | None,
    _create_file_option("--max_line_count", help="Lines in a subtitle.", syntax=COUNT_SYNTAX),
]
MaxWordsPerLine = Annotated[
    int | None,
    _create_file_option("--max_words_per_line", help="Words in a line.", syntax=COUNT_SYNTAX),
]
ClipTimestamps = Annotated[
    str,
    _create_file_option(
        "--clip_timestamps", help="Transcribe only these spans, in seconds: start,end,..."
    ),
]
ModelDirectory = Annotated[
    Path | None, _create_file_option("--model_dir", help="The directory for downloaded models.")
]
ThreadCount = Annotated[
    int, Option(min=0, help="CPU threads; 0 for all.", rich_help_panel=DECODING_PANEL)
]
Fp16 = Annotated[
    ExplicitBool,
    _create_decoding_option("--fp16", help="False makes a GPU use float32.", syntax=BOOL_SYNTAX),
]

# For each field of `DecodingOptions`: its type on the command line, its syntax and its help.
DECODING_OPTIONS: dict[str, tuple[Any, ValueSyntax, str]] = {
    "task": (str, DEFAULT_SYNTAX, "transcribe or translate."),
    "temperature": (float, DEFAULT_SYNTAX, "Tokens are sampled if this is above 0."),
    "beam_size": (int | None, COUNT_SYNTAX, "The number of beams. Greedy decoding unless given."),
    "best_of": (int | None, COUNT_SYNTAX, "The number of candidates when sampling."),
    "patience": (float | None, FLOAT_SYNTAX, "Above 1, beam search continues for longer."),
    "length_penalty": (float | None, FLOAT_SYNTAX, "From 0 to 1; higher favours longer texts."),
    "initial_prompt": (str | None, DEFAULT_SYNTAX, "Text that the transcript continues."),
    "carry_initial_prompt": (ExplicitBool, BOOL_SYNTAX, "Prompt every window, not only the first."),
    "hotwords": (str | None, DEFAULT_SYNTAX, "Names and terms to favour."),
    "suppress_tokens": (str, DEFAULT_SYNTAX, "Token ids to suppress; -1 is all non-speech tokens."),
    "word_timestamps": (ExplicitBool, BOOL_SYNTAX, "Compute the times of each word."),
    "condition_on_previous_text": (
        ExplicitBool,
        BOOL_SYNTAX,
        "Prompt each window with the previous text: slower.",
    ),
    "no_speech_threshold": (
        float | None,
        FLOAT_SYNTAX,
        "A window may be skipped if its probability of no speech is higher.",
    ),
    "logprob_threshold": (
        float | None,
        FLOAT_SYNTAX,
        "Such a window is skipped if its mean log probability is lower.",
    ),
    "compression_ratio_threshold": (
        float | None,
        FLOAT_SYNTAX,
        "A window is sampled again if its text compresses more.",
    ),
    "temperature_increment_on_fallback": (
        float | None,
        FLOAT_SYNTAX,
        "The increase in temperature for each such retry.",
    ),
    "hallucination_silence_threshold": (
        float | None,
        FLOAT_SYNTAX,
        "Drop improbable words that this many seconds of silence surround.",
    ),
}


def add_decoding_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace `**decoding` in the signature of `command` with an option for each decoding field."""
    signature = inspect.signature(command, eval_str=True)
    parameters = list(signature.parameters.values())[:-1]
    defaults = DEFAULT_DECODING.model_dump() | {"suppress_tokens": str(NON_SPEECH_TOKENS)}
    for name, (value_type, syntax, help_text) in DECODING_OPTIONS.items():
        option = _create_decoding_option(f"--{name}", help=help_text, syntax=syntax)
        parameter = inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=defaults[name],
            annotation=Annotated[value_type, option],
        )
        parameters.append(parameter)
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command


def set_thread_count(thread_count: int) -> None:
    """Apply `--threads` to the whole process. 0 keeps torch's current count."""
    import torch

    torch.set_num_threads(thread_count or torch.get_num_threads())
