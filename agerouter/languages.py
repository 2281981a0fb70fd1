"""Language codes and names, from the spellings that manifests, transcripts and options use.

There are two kinds of code. A standard code is a BCP 47 language subtag, and selects the rules of
text normalization. A recognition code is what recognizers, bundles and transcripts use. The two
are equal except for the entries of `RECOGNITION_CODES`.
"""

import functools
import re

from agerouter.errors import AgeRouterError

AUTO_DETECT = "auto"
MAX_CODE_LENGTH = 3

# The recognition codes that differ from the standard code: Javanese and Filipino.
RECOGNITION_CODES = {"jv": "jw", "fil": "tl"}

# English names by recognition code, spelled as in OpenAI's transcription API. They are listed here
# because langcodes needs the large package language_data for names. Other languages have only a
# code.
LANGUAGE_NAMES = {
    "af": "afrikaans", "am": "amharic", "ar": "arabic", "as": "assamese", "az": "azerbaijani",
    "ba": "bashkir", "be": "belarusian", "bg": "bulgarian", "bn": "bengali", "bo": "tibetan",
    "br": "breton", "bs": "bosnian", "ca": "catalan", "cs": "czech", "cy": "welsh", "da": "danish",
    "de": "german", "el": "greek", "en": "english", "es": "spanish", "et": "estonian",
    "eu": "basque", "fa": "persian", "fi": "finnish", "fo": "faroese", "fr": "french",
    "gl": "galician", "gu": "gujarati", "ha": "hausa", "haw": "hawaiian", "he": "hebrew",
    "hi": "hindi", "hr": "croatian", "ht": "haitian creole", "hu": "hungarian", "hy": "armenian",
    "id": "indonesian", "is": "icelandic", "it": "italian", "ja": "japanese", "jw": "javanese",
    "ka": "georgian", "kk": "kazakh", "km": "khmer", "kn": "kannada", "ko": "korean", "la": "latin",
    "lb": "luxembourgish", "ln": "lingala", "lo": "lao", "lt": "lithuanian", "lv": "latvian",
    "mg": "malagasy", "mi": "maori", "mk": "macedonian", "ml": "malayalam", "mn": "mongolian",
    "mr": "marathi", "ms": "malay", "mt": "maltese", "my": "myanmar", "ne": "nepali", "nl": "dutch",
    "nn": "nynorsk", "no": "norwegian", "oc": "occitan", "pa": "punjabi", "pl": "polish",
    "ps": "pashto", "pt": "portuguese", "ro": "romanian", "ru": "russian", "sa": "sanskrit",
    "sd": "sindhi", "si": "sinhala", "sk": "slovak", "sl": "slovenian", "sn": "shona",
    "so": "somali", "sq": "albanian", "sr": "serbian", "su": "sundanese", "sv": "swedish",
    "sw": "swahili", "ta": "tamil", "te": "telugu", "tg": "tajik", "th": "thai", "tk": "turkmen",
    "tl": "tagalog", "tr": "turkish", "tt": "tatar", "uk": "ukrainian", "ur": "urdu", "uz": "uzbek",
    "vi": "vietnamese", "yi": "yiddish", "yo": "yoruba", "yue": "cantonese", "zh": "chinese",
}  # fmt: skip
ALTERNATIVE_NAMES = {
    "burmese": "my", "castilian": "es", "flemish": "nl", "haitian": "ht", "letzeburgesch": "lb",
    "mandarin": "zh", "moldavian": "ro", "moldovan": "ro", "panjabi": "pa", "pushto": "ps",
    "sinhalese": "si", "valencian": "ca",
}  # fmt: skip
_CODES_BY_NAME = {name: code for code, name in LANGUAGE_NAMES.items()} | ALTERNATIVE_NAMES


@functools.cache
def parse_language_code(name: str | None) -> str | None:
    """Return the standard code of a language.

    Args:
        name: A code, tag or English name, such as 'EN', 'eng', 'en_GB' or 'English'. In a list,
            such as CHAT's 'eng, spa', only the first language counts.

    Returns:
        The code, such as 'en', or None if `name` is not a language.
    """
    import langcodes

    spelling = _extract_language_part(name)
    if len(spelling) > MAX_CODE_LENGTH:
        spelling = _CODES_BY_NAME.get(spelling, "")
    if not langcodes.tag_is_valid(spelling):
        return None
    return langcodes.Language.get(spelling).prefer_macrolanguage().language


def require_language_code(name: str | None) -> str | None:
    """Return the recognition code of a language that the user requested.

    Every valid language is accepted. Each engine checks whether its model supports the code.

    Args:
        name: A code, tag or English name, or 'auto' or None to request detection.

    Returns:
        The code, or None if the language is to be detected.

    Raises:
        AgeRouterError: `name` is not a language.
    """
    if name is None or name.lower() == AUTO_DETECT:
        return None
    code = _parse_recognition_code(name)
    if code is None:
        raise AgeRouterError(
            f"there is no language {name!r}; give an ISO 639 code or an English name, such as en "
            "or German, or omit the language to have it detected"
        )
    return code


def find_language_code(name: str | None) -> str | None:
    """Return the recognition code for a language label in metadata, such as a manifest's row.

    Metadata must not fail a recording, and placeholders such as 'nan' and 'mul' are valid codes.
    So a label outside `LANGUAGE_NAMES` counts as absent, and the language is then detected.

    Args:
        name: A code, tag or English name, or any other text.

    Returns:
        A key of `LANGUAGE_NAMES`, or None.
    """
    code = _parse_recognition_code(name)
    return code if code in LANGUAGE_NAMES else None


def _parse_recognition_code(name: str | None) -> str | None:
    spelling = _extract_language_part(name)
    # The usual spellings are resolved without the time that importing langcodes takes.
    if not spelling:
        return None
    if spelling in LANGUAGE_NAMES:
        return spelling
    if spelling in _CODES_BY_NAME:
        return _CODES_BY_NAME[spelling]
    standard_code = parse_language_code(spelling)
    if standard_code is None:
        return None
    return RECOGNITION_CODES.get(standard_code, standard_code)


def _extract_language_part(name: str | None) -> str:
    """Return `name` in lower case, without any region, script, remark or further list items."""
    return re.split(r"[-_(,]", (name or "").lower())[0].strip()
