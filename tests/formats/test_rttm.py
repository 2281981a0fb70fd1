"""Speaker turns from RTTM files."""

import pytest

from agerouter.errors import AgeRouterError
from agerouter.formats.rttm import read_rttm

VALID_RTTM = (
    "SPEAKER call 1 0.5 2 <NA> <NA> ann <NA> <NA>\nSPEAKER call 1 3 1 <NA> <NA> 007 <NA> <NA>\n"
)


def read_content(tmp_path, text):
    (tmp_path / "t.rttm").write_bytes(text.encode())
    return read_rttm(tmp_path / "t.rttm")


@pytest.mark.parametrize(
    "text",
    [
        VALID_RTTM,
        "\ufeff" + VALID_RTTM.replace("\n", "\r\n\r\n").replace(" ", "\t"),
        ";; notes\nSPKR-INFO call 1 <NA> <NA> <NA> unknown ann <NA>\n" + VALID_RTTM.lower(),
        VALID_RTTM.replace("0.5", "0,5").replace(" <NA> <NA>\n", "\n"),
    ],
)
def test_read_rttm_any_dialect_returns_same_turns(tmp_path, text):
    assert read_content(tmp_path, text).get_turns("day/call.wav") == [
        (0.5, 2.5, "ann"),
        (3, 4, "007"),
    ]


@pytest.mark.parametrize("duration", ["-2", "nan", "inf", "0:02", ""])
def test_read_rttm_invalid_duration_names_line(tmp_path, duration):
    with pytest.raises(AgeRouterError, match=r"t\.rttm:1: cannot read"):
        read_content(tmp_path, VALID_RTTM.replace(" 2 ", f" {duration} "))


def test_get_turns_other_name_matches_only_for_single_input(tmp_path):
    assert len(read_content(tmp_path, VALID_RTTM).get_turns("renamed.wav")) == 2
    with pytest.raises(AgeRouterError, match=r"other\.wav: .* has no turns for it"):
        read_content(tmp_path, VALID_RTTM).get_turns("other.wav", is_only_input=False)
