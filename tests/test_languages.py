"""Language codes, checked against Whisper's own table."""

import pytest
from audio_factories import read_json_output, start_python
from whisper.tokenizer import LANGUAGES, TO_LANGUAGE_CODE

from agerouter.errors import AgeRouterError
from agerouter.languages import (
    LANGUAGE_NAMES,
    find_language_code,
    parse_language_code,
    require_language_code,
)

parametrize_parsers = pytest.mark.parametrize("parse", [find_language_code, require_language_code])


def test_language_names_equal_whisper_table():
    assert LANGUAGE_NAMES == LANGUAGES


@parametrize_parsers
def test_recognition_code_every_whisper_spelling_returns_whisper_code(parse):
    expected_codes = {code: code for code in LANGUAGES} | TO_LANGUAGE_CODE
    for spelling, expected_code in expected_codes.items():
        for variant in (spelling, spelling.upper(), f" {spelling.title()} ", f"{spelling}_GB"):
            assert parse(variant) == expected_code


@parametrize_parsers
def test_recognition_code_every_standard_code_returns_whisper_code(parse):
    for whisper_code in LANGUAGES:
        assert parse(parse_language_code(whisper_code)) == whisper_code


@parametrize_parsers
@pytest.mark.parametrize(
    ("name", "expected_code"),
    [
        ("en-GB", "en"),
        ("eng", "en"),
        ("English (UK)", "en"),
        ("eng, spa", "en"),
        ("ger", "de"),
        ("cmn", "zh"),
        ("iw", "he"),
        ("nor", "no"),
        ("jav", "jw"),
        ("tgl", "tl"),
    ],
)
def test_recognition_code_other_spelling_returns_whisper_code(parse, name, expected_code):
    assert parse(name) == expected_code


@pytest.mark.parametrize(
    ("name", "expected_code"),
    [("jw", "jv"), ("Tagalog", "fil"), ("castilian", "es"), ("zul", "zu"), ("xx", None)],
)
def test_parse_language_code_returns_standard_code(name, expected_code):
    assert parse_language_code(name) == expected_code


@pytest.mark.parametrize("name", [None, "auto", "AUTO"])
def test_require_language_code_auto_returns_none(name):
    assert require_language_code(name) is None


def test_require_language_code_language_outside_whisper_returns_code():
    assert require_language_code("zul") == "zu"


@pytest.mark.parametrize("name", ["Englsh", "klingon", "xx", "e", "und", ""])
def test_require_language_code_invalid_name_raises(name):
    with pytest.raises(AgeRouterError, match=f"no language {name!r}; give an ISO 639 code"):
        require_language_code(name)


@pytest.mark.parametrize("name", [None, "", "auto", "nan", "mul", "zu", "unknown"])
def test_find_language_code_unlisted_label_returns_none(name):
    assert find_language_code(name) is None


def test_require_language_code_usual_spellings_import_no_library():
    process = start_python(
        "import json, sys\n"
        "from agerouter.languages import require_language_code\n"
        "list(map(require_language_code, [None, 'en', 'en-GB', 'German']))\n"
        "print(json.dumps(sorted({'langcodes', 'torch', 'whisper'} & sys.modules.keys())))"
    )
    assert read_json_output(process) == []
