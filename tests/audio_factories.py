"""Test audio, corpora and skip markers. The sample is synthetic, so it cannot test accuracy."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from huggingface_hub import try_to_load_from_cache

from agerouter.audio import load_audio
from agerouter.audio.augment import generate_noise
from agerouter.audio.samples import change_speed, get_duration
from agerouter.engines.base import LocalRecognizer
from agerouter.engines.parakeet.weights import REVISION, WEIGHTS_FILENAME
from agerouter.runtime.model_files import PARAKEET_MODEL_ID
from agerouter.types.decoding import DecodingOptions
from agerouter.types.hypothesis import AudioChunk
from agerouter.types.span import SAMPLE_RATE, Span

REPOSITORY_ROOT = Path(__file__).parent.parent
SAMPLE_PATH = REPOSITORY_ROOT / "examples" / "sample.flac"
SAMPLE_TEXT = "Our little dog ran across the garden and found a yellow flower."
TINY_WHISPER = "openai/whisper-tiny"
CORPORA_DIRECTORY = Path(
    os.environ.get("AGEROUTER_CORPORA", REPOSITORY_ROOT.parent / "shared" / "corpora")
)
SPEED_BY_GROUP = {"child": 1.25, "adult": 1.0, "elderly": 0.8}
SPEED_BY_SEX = {"female": 1.06, "male": 0.94}
AGE_BY_GROUP = {"child": 8, "adult": 31, "elderly": 67}

needs_corpora = pytest.mark.skipif(
    not CORPORA_DIRECTORY.is_dir(),
    reason="needs real speech: set AGEROUTER_CORPORA to the directory of the corpora",
)
needs_parakeet = pytest.mark.skipif(
    not (
        os.environ.get("CI")
        or try_to_load_from_cache(PARAKEET_MODEL_ID, WEIGHTS_FILENAME, revision=REVISION)
    ),
    reason=f"needs {PARAKEET_MODEL_ID} in the Hugging Face cache: set CI=1 to download its 2.5 GB",
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_safe_torch_load = pytest.mark.skipif(torch.__version__ < "2.10", reason="needs torch 2.10")
# Without a GPU, the same test still runs in the CPU's fastest data type.
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def make_speech(group, seed=0):
    """Return the sample at a speed that simulates `group`, varied slightly by `seed`."""
    rng = np.random.default_rng([seed, list(SPEED_BY_GROUP).index(group)])
    samples = change_speed(load_audio(SAMPLE_PATH), SPEED_BY_GROUP[group] * rng.uniform(0.98, 1.02))
    return samples + 0.002 * generate_noise(len(samples), rng)


def make_conversation(*groups, pause=0.4):
    """Return a recording with one turn for each of `groups`, and each turn's start in seconds.

    Every turn is followed by `pause` seconds of silence.
    """
    turns = [np.pad(make_speech(group, 40), (0, int(pause * SAMPLE_RATE))) for group in groups]
    start_times = np.cumsum([0, *map(len, turns[:-1])]) / SAMPLE_RATE
    return np.concatenate(turns), start_times


def write_corpus(directory, manifest_name, seeds, groups=tuple(SPEED_BY_GROUP), text=SAMPLE_TEXT):
    """Write a JSONL manifest with a speaker and a clip for each group and seed; return its path."""
    lines = []
    for group, seed in itertools.product(groups, seeds):
        speaker = f"{group}-{seed}"
        filename = f"{speaker}.wav"
        soundfile.write(directory / filename, make_speech(group, seed), SAMPLE_RATE)
        row = {"audio": filename, "text": text, "speaker": speaker, "group": group}
        lines.append(json.dumps(row | {"language": "en"}) + "\n")
    manifest_path = directory / manifest_name
    manifest_path.write_text("".join(lines))
    return manifest_path


def write_demographic_corpus(directory, manifest_name, seeds):
    """Write a CSV manifest with a speaker for each age, sex and seed, and return its path."""
    lines = ["audio,speaker,age,sex,text"]
    for group, sex, seed in itertools.product(AGE_BY_GROUP, SPEED_BY_SEX, seeds):
        age = AGE_BY_GROUP[group]
        speaker = f"{age}-{sex}-{seed}"
        samples = change_speed(make_speech(group, seed), SPEED_BY_SEX[sex])
        soundfile.write(directory / f"{speaker}.wav", samples, SAMPLE_RATE)
        lines.append(f"{speaker}.wav,{speaker},{age},{sex},{SAMPLE_TEXT}")
    manifest_path = directory / manifest_name
    manifest_path.write_text("\n".join(lines))
    return manifest_path


def transcribe_samples(engine, samples, adapter=None, **options):
    """Return the English hypothesis for `samples`. Whisper uses its 30 s window."""
    chunk = AudioChunk(samples, "en", [Span(0.0, get_duration(samples) - 0.5)])
    recognizer = LocalRecognizer(engine, adapter)
    return next(recognizer.transcribe_chunks([chunk], DecodingOptions(**options)))


def read_python_examples(page):
    """Return the Python code blocks of the Markdown file `page`, relative to the repository."""
    return re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / page).read_text(), re.S)


def start_python(code, **environment):
    """Start a process that runs `code`, with the additional `environment` variables."""
    command = [sys.executable, "-c", code]
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE)


def read_json_output(process):
    """Wait for `process` to succeed, and return its standard output parsed as JSON."""
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return json.loads(output)
