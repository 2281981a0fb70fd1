import pytest

from agerouter.engines.parakeet.vocabulary import LANGUAGE_SCRIPTS, is_in_script


@pytest.mark.parametrize(
    ("subword", "languages"),
    [
        ("the", {"en", "de"}),
        ("ü", {"de"}),
        ("д", {"ru"}),
        ("λ", {"el"}),
        (".", {"en", "de", "ru", "el"}),
        ("<|en|>", set()),
    ],
)
def test_is_in_script_allows_each_language_only_its_letters(subword, languages):
    candidates = "en", "de", "ru", "el"
    assert {
        code for code in candidates if is_in_script(subword, LANGUAGE_SCRIPTS[code])
    } == languages
