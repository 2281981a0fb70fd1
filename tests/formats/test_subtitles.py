"""SRT, WebVTT and plain text, with their speaker labels."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transcript_factories import make_srt, make_vtt, read_error, read_rows

VALID_SRT = make_srt("How many?", "3", "It was\n12")


@pytest.mark.parametrize(
    "content",
    [
        VALID_SRT,
        VALID_SRT.replace(",000", ""),
        VALID_SRT.replace(",000", ".0"),
        VALID_SRT.replace(",000", ":000"),
        VALID_SRT.replace("00:00:", "0:"),
        VALID_SRT.replace(" --> ", "->"),
        VALID_SRT.replace("-->", "\u2014>"),
        VALID_SRT.replace("\n", "\r"),
        VALID_SRT.replace("\n", "\r\r\n"),
        VALID_SRT.replace("\n\n", "\n"),
        VALID_SRT.replace("\n\n2\n", "\n7\n").replace("\n\n3\n", "\n9\n"),
        VALID_SRT[2:].replace("\n\n2\n", "\n").replace("\n\n3\n", "\n"),
        "Interview with Eva\n\n" + VALID_SRT + "\n\n",
    ],
)
def test_read_subtitles_keeps_every_cue_however_it_is_typed(tmp_path, content):
    rows = read_rows(tmp_path, ".srt", content, "start end text")
    assert rows == [(0, 1, "How many?"), (1, 2, "3"), (2, 3, "It was 12")]


@pytest.mark.parametrize("suffix", [".vtt", ".txt"])
def test_read_subtitles_accepts_commas_in_webvtt_times(tmp_path, suffix):
    content = make_vtt("One.", "Two.").replace("02.000", "02,000")
    assert read_rows(tmp_path, suffix, content, "end text") == [(1, "One."), (2, "Two.")]


@pytest.mark.parametrize(
    ("timing", "message"),
    [
        ("00:00:0l,000 --> 00:00:02,000", "call.srt:6: cannot read"),
        ("00:00:01,000 00:00:02,000", "call.srt:6: cannot read"),
        ("00:00:01,000 -->", "call.srt:6: cannot read"),
        ("00:00:03,000 --> 00:00:02,000", "call.srt:6: the cue ends before it starts"),
        ("Twice.", "call.srt:5: cue 2 has no times"),
    ],
)
def test_read_subtitles_names_the_line_of_malformed_times(tmp_path, timing, message):
    content = make_srt("One.", "Two.").replace("00:00:01,000 --> 00:00:02,000", timing)
    assert message in read_error(tmp_path, ".srt", content)


def test_read_subtitles_keeps_cues_without_duration_or_with_the_same_start(tmp_path):
    content = make_srt("One.", "Two.", "Three.", "Four.")
    content = content.replace("--> 00:00:02", "--> 00:00:01").replace("03,000 -->", "02,000 -->")
    rows = read_rows(tmp_path, ".srt", content, "start text")
    assert rows == [(0, "One."), (1, "Two."), (2, "Three."), (2.01, "Four.")]


@pytest.mark.parametrize(
    "names",
    [
        ("Eva Lind (she/her)", "Omar Said"),
        ("Jan van der Berg", "Lind, Eva"),
        ("Dr. J. O'Neil-Ray", "Eva's iPhone"),
        ("eva", "omar"),
        ("Meeting room", "He Wei"),
        ("+1 555 0100", "Ana Maria de la Cruz y Lopez Garcia"),
        ("\N{BLOSSOM} Eva", "Omar"),
        ("\u5f20\u4e09", "\u674e\u56db"),
    ],
)
def test_read_subtitles_takes_names_as_speakers(tmp_path, names):
    first, second = names
    content = make_vtt(f"{first}: Hello.", f"{second}: He said: no.", f"{first}: Good.")
    first = first.removesuffix(" (she/her)")
    expected = [(first, "Hello."), (second, "He said: no."), (first, "Good.")]
    assert read_rows(tmp_path, ".vtt", content) == expected


@pytest.mark.parametrize(
    "cue",
    [
        "<v Eva>Hello.</v>\n<v Omar>Hi.</v>",
        "<v Eva>Hello. <v.loud Omar>Hi.",
        "- EVA: Hello.\n- OMAR: Hi.",
    ],
)
def test_read_subtitles_separates_two_speakers_in_a_cue(tmp_path, cue):
    rows = read_rows(tmp_path, ".vtt", make_vtt(cue))
    assert [(speaker.title(), text) for speaker, text in rows] == [
        ("Eva", "Hello."),
        ("Omar", "Hi."),
    ]


@pytest.mark.parametrize(
    ("cue", "expected"),
    [
        ("It is <ruby>two<rp>(</rp><rt>2</rt><rp>)</rp></ruby>.", "It is two."),
        ("See www.example.com now.", "See www.example.com now."),
        ("If 2 &lt; 3 then 3 &gt; 2", "If 2 < 3 then 3 > 2"),
        ("It is **very** \x1b[32mbig\x1b[0m", "It is very big"),
        ("2 * 3 is 6 and 2 * 4 is 8", "2 * 3 is 6 and 2 * 4 is 8"),
        ("I have two\nthings: a cat and a dog", "I have two things: a cat and a dog"),
    ],
)
def test_read_subtitles_removes_only_markup(tmp_path, cue, expected):
    assert read_rows(tmp_path, ".vtt", make_vtt(cue), "text") == [(expected,)]


@pytest.mark.parametrize(
    ("cues", "expected"),
    [
        (["a b", "a b\nc d", "c d\ne f"], ["a b", "c d", "e f"]),
        (["a<00:00:00.500><c> b</c>", "a b", "a b\na b", "a b"], ["a b", "a b"]),
        (["No.", "No.", "No.\nI said no."], ["No.", "No.", "No. I said no."]),
        (["<u>Go</u> on", "Go <u>on</u>", "<u>Go</u> on", "Go <u>on</u>"], ["Go on", "Go on"]),
    ],
)
def test_read_subtitles_drops_redisplayed_text_but_not_repeated_speech(tmp_path, cues, expected):
    assert [text for (text,) in read_rows(tmp_path, ".vtt", make_vtt(*cues), "text")] == expected


def test_read_subtitles_rejects_a_partly_corrected_highlight(tmp_path):
    content = make_srt("<u>A</u> big dog", "A <u>big</u> dog", "A big <u>cat</u>")
    assert "call.srt:11: this highlighted cue differs" in read_error(tmp_path, ".srt", content)


@pytest.mark.parametrize(
    "text",
    [
        "Good morning.\nWe meet at 10:30\nPlease come.",
        "Lunch is ready.\nAround 12:30\nwe eat.",
        "10:30 is too early.\nCome later.",
        "He said: come here.\nThe dog ran.\nHe said: sit.",
        "The teacher asked: why?\nShe said: because.",
        "HE SAID: COME HERE",
        "Look: a dog.\nIt runs.\nLook: a cat.",
        "Step one: mix.\nStep two: bake.",
        "Cat\nDog\nCat\nFish",
        "The transcript is ready.",
        "3.5 4.5 5.5 are numbers",
    ],
)
def test_read_plain_text_keeps_speech_that_resembles_markup(tmp_path, text):
    assert read_rows(tmp_path, ".txt", text) == [(None, text)]


@pytest.mark.parametrize(
    "content",
    [
        "Audio file\ncall.mp3\nTranscript\n00:00:01 Speaker 1\nHello there.\n"
        "00:00:03 Eva\nI am fine.",
        "Title: Week 2\nDate: 3 May\n\nInterviewer: Hello there.\nEva: I am fine.",
        "Omar Said  0:01\nHello there.\n\nEva Lind  0:03\nI am fine.",
        "Speaker 1\nHello there.\nSpeaker 2\nI am fine.",
        "0:01\nHello there.\n0:03\nI am fine.",
        "[00:01.000 --> 00:02.000] Hello there.\n[00:03.000 --> 00:04.000] I am fine.",
        "Omar\tHello there.\nEva\tI am fine.",
        "**Omar:** Hello there.\n**Eva:** I am fine.",
        "Audiodatei\na.mp3\nTranskript\n00:00:01 Sprecher 1\nHello there.\n00:00:03\nI am fine.",
        "[Omar Said] 10:03:22\nHello there.\n[Eva] 10:03:25\nI am fine.",
        "00:00:01\nOmar\nHello there.\n00:00:03\nEva\nI am fine.\nTranscribed by a tool",
        "Omar:\nHello there.\nEva:\nI am fine.",
        "start\tend\ttext\n0\t1500\tHello there.\n1600\t3000\tI am fine.",
    ],
)
def test_read_plain_text_removes_headings_names_and_times(tmp_path, content):
    assert read_rows(tmp_path, ".txt", content, "text") == [("Hello there.\nI am fine.",)]


@pytest.mark.parametrize(
    "content",
    [
        "0.5\t1.5\tHello\n\\\t100.0\t900.0\n2.0\t3.0\t7\n3.0\t4.0\t\n",
        '"0.5";"1.5";"Hello"\n2.0;3.0;7\n',
        "tmin\ttier\ttext\ttmax\n5e-1\tEva\tHello\t1.5\n2.0\tEva\tseven\t3.0\n",
        "0,5\t1,5\tHello\n2,0\t3,0\t7\n",
        "tx\t\t00:00:00.500\t0.5\t00:00:01.500\t1.5\tHello\n"
        "tx\t\t00:00:02.000\t2.0\t00:00:03.000\t3.0\t7",
    ],
)
def test_read_plain_text_takes_the_times_of_a_label_track(tmp_path, content):
    rows = read_rows(tmp_path, ".txt", content, "start end text")
    assert rows == [(0.5, 1.5, "Hello"), (2, 3, "seven" if "seven" in content else "7")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("We saw it.\nStar Wars: it was long.", "call.txt:2: 'Star Wars' could be a speaker"),
        ("Question: why?\nAnswer: no.\nQuestion: how?", "call.txt:1: 'Question' could be"),
        ("At the farm\nOmar: Hello.\nEva: Hi.", "call.txt:1: 'At the farm' could be a title"),
        ("Omar\nHello there.\nEva\nI am fine.", "call.txt:1: 'Omar' could be a speaker"),
        ("9:15 we left.\n10:30 we arrived.", "call.txt:1: '9:15' could be a timestamp"),
        ("Mum yelled: go.\nEva: No.\nEva: Why?", "call.txt:1: 'Mum yelled' could be"),
        ("Recording: that is what I like\nyes", "call.txt:1: 'Recording' could be"),
        ("n/a\t1.5\tHello\n2.0\t3.0\tHi", "call.txt:1: this line has no start"),
        ("0.5\t1.5\tHello\n2.0\t3.0\tHi\nBye", "call.txt:3: this line has no start"),
    ],
)
def test_read_plain_text_names_an_ambiguous_line(tmp_path, content, message):
    assert message in read_error(tmp_path, ".txt", content)


@given(
    st.lists(
        st.lists(st.sampled_from(["go", "7", "2", "Cat", "at 10:30", "No."]), min_size=1),
        min_size=1,
    )
)
def test_read_subtitles_loses_no_word(tmp_path_factory, cues):
    texts = [" ".join(words) for words in cues]
    rows = read_rows(tmp_path_factory.mktemp("cues"), ".srt", make_srt(*texts), "text")
    assert [text for (text,) in rows] == texts
