"""Small models with random weights, as transformers saves them. Nothing is downloaded."""

import string

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from agerouter.engines.registry import load_engine
from agerouter.runtime.lora import Adapter

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
NON_ENGLISH_SUBWORDS = ["<unk>", "<pad>", "\N{CYRILLIC SMALL LETTER DE}"]
BPE_MERGES = [(SPACE, letter) for letter in string.ascii_lowercase]
SUBWORDS = [
    *NON_ENGLISH_SUBWORDS,
    *string.ascii_letters,
    *".,'",
    SPACE,
    *map("".join, BPE_MERGES),
    "<blank>",
]
BLANK_ID = len(SUBWORDS) - 1


def write_whisper(directory):
    """Save a two-layer Whisper in `directory`, and return its source."""
    config = transformers.WhisperConfig(
        vocab_size=51865, decoder_start_token_id=50258, d_model=64,
        encoder_layers=2, encoder_attention_heads=2, encoder_ffn_dim=256,
        decoder_layers=2, decoder_attention_heads=2, decoder_ffn_dim=256,
    )  # fmt: skip
    model = transformers.WhisperForConditionalGeneration(config)
    _randomize_weights(model)
    model.model.decoder.layer_norm.weight *= 4  # or the timestamps together outweigh any word
    model.save_pretrained(directory)
    return str(directory)


def write_parakeet(directory, non_english_bias=-30.0):
    """Save a six-layer Parakeet in `directory`, and return its source.

    `non_english_bias` is added to the logits of NON_ENGLISH_SUBWORDS.
    """
    encoder_config = transformers.ParakeetEncoderConfig(
        hidden_size=32, intermediate_size=64, num_hidden_layers=6, num_attention_heads=2,
        num_mel_bins=128, subsampling_conv_channels=8,
        attention_bias=False, convolution_bias=False, scale_input=False,
    )  # fmt: skip
    config = transformers.ParakeetTDTConfig(
        encoder_config=encoder_config.to_dict(), decoder_hidden_size=32,
        vocab_size=len(SUBWORDS), blank_token_id=BLANK_ID, pad_token_id=SUBWORDS.index("<pad>"),
    )  # fmt: skip
    model = transformers.ParakeetForTDT(config)
    _randomize_weights(model)
    # Each token must depend on the audio and on the previous tokens, and not only on the biases.
    model.encoder.subsampling.linear.weight *= 100
    model.decoder.embedding.weight *= 20
    model.decoder.decoder_projector.weight *= 5
    for layer in model.encoder.layers:
        layer.self_attn.o_proj.weight /= 3
    head = model.joint.head
    head.weight.sub_(head.weight.mean(dim=1, keepdim=True)).mul_(3)
    head.bias[: len(NON_ENGLISH_SUBWORDS)] = non_english_bias
    head.bias[BLANK_ID] = 4.0
    model.generation_config.decoder_start_token_id = BLANK_ID
    model.generation_config.suppress_tokens = list(range(len(SUBWORDS), len(head.bias)))
    model.save_pretrained(directory)
    token_ids = {subword: token_id for token_id, subword in enumerate(SUBWORDS)}
    tokenizer = Tokenizer(models.BPE(token_ids, BPE_MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(directory / "tokenizer.json"))
    return str(directory)


def make_random_adapter(shapes, std=0.02):
    """Return an adapter of rank 2 that changes every layer of `shapes`."""
    adapter = Adapter.create_untrained(shapes, 2, 0, torch.device("cpu"))
    generator = torch.Generator().manual_seed(1)
    for name in shapes:
        adapter.weights[f"{name}.up"].normal_(std=std, generator=generator)
    return adapter


def load_float32_engine(source, device="cpu"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGEROUTER_FLOAT32", "1")
        return load_engine(source, device)


def _randomize_weights(model):
    """Freeze `model` and randomize every tensor, so that omitting any one changes the output."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(model.requires_grad_(False).state_dict().items()):
        if weight.dim() > 1:
            weight.normal_(std=weight[0].numel() ** -0.5, generator=generator)
        elif weight.dim() == 1:
            is_offset = name.endswith("mean") or "bias" in name
            weight.normal_(0.0 if is_offset else 1.0, 0.1, generator=generator)
