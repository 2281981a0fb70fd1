"""Load Parakeet in other libraries, as systems that decode greedily.

Each loader imports its library, so that a job's process contains no other.
"""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agerouter.audio import load_audio
from agerouter.errors import require_extra
from agerouter.experiments.benchmarks.timing_job import TimingJob, TranscribeFiles
from agerouter.types.span import SAMPLE_RATE, Samples

CHUNK_SAMPLES = 30 * SAMPLE_RATE  # a peer gets a long recording in chunks of this length
TRANSFORMERS_BATCH_SIZE = 16


def load_transformers_parakeet(job: TimingJob) -> TranscribeFiles:
    """Load the directory `job.model` in transformers."""
    from tokenizers import Tokenizer

    generate_tokens = load_transformers_search(Path(str(job.model)), job.device)
    tokenizer = Tokenizer.from_file(f"{job.model}/tokenizer.json")

    def transcribe_chunks(chunks: list[Samples]) -> list[str]:
        token_sequences = map_in_batches(generate_tokens, chunks, TRANSFORMERS_BATCH_SIZE)
        return tokenizer.decode_batch(token_sequences)

    return lambda paths: _transcribe_in_chunks(transcribe_chunks, paths)


def load_onnx_parakeet(job: TimingJob, batch_size: int = 1) -> TranscribeFiles:
    """Load the int8 export `job.model` in onnx-asr, to decode `batch_size` chunks at a time."""
    import onnx_asr
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = job.thread_count
    # The two sessions alternate, so the idle one's threads must not spin on the other's cores.
    session_options.add_session_config_entry("session.force_spinning_stop", "1")
    model: Any = onnx_asr.load_model(
        "nemo-conformer-tdt",
        job.model,
        quantization="int8",
        sess_options=session_options,
        providers=["CPUExecutionProvider"],
    )

    def transcribe_chunks(chunks: list[Samples]) -> list[str]:
        return map_in_batches(model.recognize, chunks, batch_size)

    return lambda paths: _transcribe_in_chunks(transcribe_chunks, paths)


def load_transformers_search(
    model_directory: Path, device_name: str
) -> Callable[[list[Samples]], list[list[int]]]:
    """Load Parakeet in transformers, in the fastest floating-point type of the device.

    Args:
        model_directory: Holds the model's configuration and weights.
        device_name: "cpu", "cuda" or "cuda:N".

    Returns:
        A function from a batch of clips to the token ids of each, without blanks and padding.
    """
    with require_extra("transformers"):
        from transformers import AutoModelForTDT, ParakeetFeatureExtractor
    from agerouter.runtime.backend import select_backend

    backend = select_backend(device_name)
    device = backend.device
    model = AutoModelForTDT.from_pretrained(model_directory, dtype=backend.float_dtype).to(device)
    config = model.config
    extractor = ParakeetFeatureExtractor(feature_size=config.encoder_config.num_mel_bins)
    # These are the options of NVIDIA's generation_config.json, which our engine does not download.
    duration_ids = [config.vocab_size + index for index in range(len(config.durations))]
    options = {"decoder_start_token_id": config.blank_token_id, "suppress_tokens": duration_ids}
    special_ids = {config.blank_token_id, config.pad_token_id}

    def generate_tokens(clips: list[Samples]) -> list[list[int]]:
        inputs = extractor(
            clips,
            sampling_rate=SAMPLE_RATE,
            return_tensors="pt",
            return_attention_mask=True,
            device=str(device),
        )
        output = model.generate(**inputs.to(device, model.dtype), **options)
        # A finished sequence can emit further tokens until the longest of its batch finishes.
        frame_counts = model._get_subsampling_output_length(inputs.attention_mask.sum(-1))
        start_frames = output.durations.cumsum(1) - output.durations
        is_past_end = start_frames >= frame_counts[:, None].to(device)
        token_sequences = []
        for row in output.sequences.masked_fill(is_past_end, config.blank_token_id).tolist():
            token_sequences.append([token_id for token_id in row if token_id not in special_ids])
        return token_sequences

    return generate_tokens


def map_in_batches[Result](
    process_batch: Callable[[list[Samples]], list[Result]],
    clips: Sequence[Samples],
    batch_size: int,
) -> list[Result]:
    """Apply `process_batch` to `clips`, sorted by length to reduce padding.

    Args:
        process_batch: Returns one result for each clip of a batch.
        clips: The audio.
        batch_size: The maximum number of clips in a batch.

    Returns:
        The results, in the order of `clips`.
    """
    sorted_indices = sorted(range(len(clips)), key=lambda index: len(clips[index]))
    results: dict[int, Result] = {}
    for batch_indices in itertools.batched(sorted_indices, batch_size):
        batch_results = process_batch([clips[index] for index in batch_indices])
        results.update(zip(batch_indices, batch_results, strict=True))
    return [results[index] for index in range(len(clips))]


def _transcribe_in_chunks(
    transcribe_chunks: Callable[[list[Samples]], list[str]], paths: Sequence[str]
) -> list[str]:
    """Split each file into chunks, transcribe them all in one call, and join each file's texts."""
    chunks_by_file = []
    for samples in map(load_audio, paths):
        # A remainder of less than a second stays with the preceding chunk.
        split_indices = range(CHUNK_SAMPLES, len(samples) - SAMPLE_RATE, CHUNK_SAMPLES)
        chunks_by_file.append(np.split(samples, split_indices))
    texts = iter(transcribe_chunks(list(itertools.chain(*chunks_by_file))))
    return [" ".join(itertools.islice(texts, len(chunks))) for chunks in chunks_by_file]
