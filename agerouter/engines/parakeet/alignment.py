"""Timed words from the timed tokens of Parakeet's search."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from torch import Tensor

from agerouter.engines.parakeet.search import SearchResult, TimedToken
from agerouter.engines.parakeet.vocabulary import SPACE, SubwordVocabulary
from agerouter.engines.sentences import FINAL_MARKS
from agerouter.types.hypothesis import TokenizedWord

OPEN_SENTENCE_LOG_ODDS = -6.0  # of a final mark against the blank; below it, a sentence continues


class WordBuilder:
    """Groups tokens into words.

    Attributes:
        final_mark_ids: The token ids of the marks that end a sentence.
    """

    def __init__(self, vocabulary: SubwordVocabulary) -> None:
        self._vocabulary = vocabulary
        self.final_mark_ids = vocabulary.find_token_ids(FINAL_MARKS)

    def build_words(self, result: SearchResult, duration: float) -> list[TokenizedWord]:
        """Return the words of `result`, within `duration` seconds. The last has a final mark."""
        token_groups = self._group_tokens(result.tokens)
        if not token_groups:
            return []
        max_ends = [*(group[0].start for group in token_groups[1:]), duration]
        words = list(map(self._build_word, token_groups, max_ends))
        words[-1] = self._add_final_mark(words[-1], result.next_logits)
        return words

    def _group_tokens(self, tokens: Sequence[TimedToken]) -> list[list[TimedToken]]:
        """Return the tokens of each word, without the groups that are only punctuation."""
        groups: list[list[TimedToken]] = []
        for token in tokens:
            starts_word = self._vocabulary.subwords[token.id].startswith(SPACE)
            # A separate space belongs to the word that follows it, such as a number.
            follows_space = bool(groups) and self._join_tokens(groups[-1]).isspace()
            if not groups or (starts_word and not follows_space):
                groups.append([])
            groups[-1].append(token)
        return [group for group in groups if self._join_tokens(group).strip(FINAL_MARKS + ", ")]

    def _build_word(self, tokens: Sequence[TimedToken], max_end: float) -> TokenizedWord:
        # A mark may be emitted long after its word, so it does not extend the word's time.
        alphanumeric_tokens = list(filter(self._is_alphanumeric, tokens)) or tokens
        return TokenizedWord(
            word=f" {self._join_tokens(tokens).strip()}",
            start=min(tokens[0].start, max_end),
            end=min(alphanumeric_tokens[-1].end, max_end),
            probability=fmean(token.probability for token in alphanumeric_tokens),
            tokens=tuple(token.id for token in tokens),
        )

    def _add_final_mark(self, word: TokenizedWord, next_logits: Tensor) -> TokenizedWord:
        """Append the most probable final mark to `word`, unless it has one."""
        stem = word.word.rstrip(",;: ")
        if stem.rstrip("\"')").endswith(tuple(FINAL_MARKS)):
            return word
        mark_id = max(self.final_mark_ids, key=lambda token_id: next_logits[token_id].item())
        mark_log_odds = (next_logits[mark_id] - next_logits.max()).item()
        is_open = stem != word.word or mark_log_odds < OPEN_SENTENCE_LOG_ODDS
        return replace(
            word,
            word=stem + self._vocabulary.subwords[mark_id],
            tokens=(*word.tokens, mark_id),
            open_text=word.word if is_open else None,
        )

    def _is_alphanumeric(self, token: TimedToken) -> bool:
        return any(map(str.isalnum, self._vocabulary.subwords[token.id]))

    def _join_tokens(self, tokens: Sequence[TimedToken]) -> str:
        return self._vocabulary.join_subwords(token.id for token in tokens)
