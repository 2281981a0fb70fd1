"""The trie with which Parakeet's search boosts hotwords and the words of a prompt."""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from agerouter.engines.parakeet.vocabulary import SubwordVocabulary

FIRST_TOKEN_BOOST = 4.0  # added to the logit of a hotword's first token
NEXT_TOKEN_BOOST = 8.0  # added to the logits of its further tokens
MAX_HOTWORD_COUNT = 300
HOTWORD_PATTERN = re.compile(r"[\w'-]+")
# A prompt's short words, like "the", need no boost and would replace other words.
PROMPT_WORD_PATTERN = re.compile(r"[\w'-]{4,}")


class HotwordTrie(NamedTuple):
    """A trie of token sequences, whose root is node 0.

    Attributes:
        transitions: The next node for each node and token.
        boosts: The logit boost for reaching each node.
    """

    transitions: Tensor
    boosts: Tensor


def build_hotword_trie(
    vocabulary: SubwordVocabulary,
    device: torch.device,
    hotwords: str | None,
    prompt: str | None,
    language: str,
) -> HotwordTrie:
    """Build the trie of the words to boost, each as it is given and with a capital.

    Args:
        vocabulary: The model's subwords.
        device: The device of the search.
        hotwords: Text of which every word is boosted.
        prompt: Text of which the words with four or more characters are boosted.
        language: The language in whose script the words are spelled.
    """
    words = HOTWORD_PATTERN.findall(hotwords or "") + PROMPT_WORD_PATTERN.findall(prompt or "")
    nodes_by_prefix: dict[tuple[int, ...], int] = {(): 0}
    for word in list(dict.fromkeys(words))[:MAX_HOTWORD_COUNT]:
        for spelling in (word, word[0].upper() + word[1:]):
            token_ids = tuple(vocabulary.encode_text(spelling, language))
            for length in range(1, len(token_ids) + 1):
                nodes_by_prefix.setdefault(token_ids[:length], len(nodes_by_prefix))
    token_count = len(vocabulary.subwords) + 1  # with the blank
    transitions = torch.zeros(len(nodes_by_prefix), token_count, dtype=torch.int32)
    boosts = torch.zeros(len(nodes_by_prefix))
    # Shorter prefixes come first, so that continuing a word overrides starting another.
    for prefix in sorted(nodes_by_prefix, key=len)[1:]:
        node = nodes_by_prefix[prefix]
        if len(prefix) == 1:
            transitions[:, prefix[0]] = node
            boosts[node] = FIRST_TOKEN_BOOST
        else:
            transitions[nodes_by_prefix[prefix[:-1]], prefix[-1]] = node
            boosts[node] = NEXT_TOKEN_BOOST
    return HotwordTrie(transitions.to(device), boosts.to(device))
