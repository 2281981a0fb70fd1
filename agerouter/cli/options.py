"""The arguments and options that several commands share."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

AudioPaths = Annotated[
    list[str],
    Argument(help="Audio or video files, directories and manifests; - is standard input."),
]
ManifestPath = Annotated[
    Path, Argument(help="A CSV, TSV or JSON Lines file, or the directory of a corpus.")
]
OutputDirectory = Annotated[Path, Option("--output", "-o", help="The directory to write to.")]
BundleName = Annotated[
    str | None,
    Option("--bundle", help="A bundle directory or a shipped bundle.", show_default="parakeet"),
]
ClassifierName = Annotated[
    str | None, Option("--classifier", help="Which of the bundle's classifiers to use.")
]
BaseModel = Annotated[
    str | None,
    Option(help="A directory, .pt file or Hugging Face id that holds the bundle's base model."),
]
FallbackModel = Annotated[
    str | None,
    Option(
        help="The Whisper for translation and for the languages that Parakeet lacks: a name like "
        "turbo, a Hugging Face id, a directory or a .pt file.",
        show_default="small, 970 MB",
    ),
]
Groups = Annotated[
    str | None, Option(help="The only age groups that will speak, like adult,elderly.")
]
Age = Annotated[
    str | None,
    Option(
        help="The known age, in years or as a group: 7 for all the speech, 7,adult for the people "
        "present in any order, or CHI=7,MOT=adult by name."
    ),
]
SameSpeaker = Annotated[
    bool,
    Option(
        "--same-speaker", help="All the audio has one speaker: classify and decode it together."
    ),
]
Context = Annotated[
    bool, Option(help="Decode each speaker with their other speech, or else each chunk alone.")
]
Language = Annotated[
    str | None, Option(help="A language code or name, like en or English. Detected unless given.")
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Jsonl = Annotated[bool, Option("--jsonl", help="Print one JSON object for each input.")]
FullWindow = Annotated[
    bool, Option("--full-window", help="Give every clip Whisper's 30 s window: many times slower.")
]
Tiers = Annotated[
    str | None,
    Option(help="The tiers of TextGrid and ELAN files that hold speech, like Ann,Bob."),
]
SchedulerAddress = Annotated[
    str | None, Option(help="Run on the Dask cluster at this address, like tcp://HOST:8786.")
]


def read_stdin_audio(audio_paths: Sequence[str]) -> bytes:
    """Read standard input if "-" is among `audio_paths`; otherwise return no bytes."""
    return sys.stdin.buffer.read() if "-" in audio_paths else b""
