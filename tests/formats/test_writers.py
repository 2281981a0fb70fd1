"""A segment's text stays text in every output format."""

import csv
import html
import io

import pytest
import webvtt
from hypothesis import given
from hypothesis import strategies as st
from transcript_factories import make_transcript

from agerouter.corpus.hypotheses import read_hypotheses
from agerouter.formats.base import RenderOptions, SubtitleOptions
from agerouter.formats.registry import render_transcript

MARKUP = '<b>AT&T</b> &amp; 1 --> 2 {\\an8} "x"'


@pytest.mark.parametrize(
    "subtitle_options", [SubtitleOptions(), SubtitleOptions(highlight_words=True)]
)
def test_render_transcript_vtt_is_parsed_back_to_the_same_text(subtitle_options):
    cues = webvtt.from_string(
        render_transcript(make_transcript(MARKUP), "vtt", RenderOptions(subtitle_options))
    ).captions
    texts = {cue.raw_text.replace("<u>", "").replace("</u>", "") for cue in cues}
    assert [text for text in texts if "<" in text] == []
    assert set(map(html.unescape, texts)) == {MARKUP}


def test_render_transcript_srt_escapes_only_what_could_be_markup():
    text = render_transcript(make_transcript(MARKUP), "srt").splitlines()[2]
    assert text == '&lt;b>AT&T&lt;/b> &amp;amp; 1 --&gt; 2 &#123;\\an8} "x"'


def test_render_transcript_measures_line_width_before_escaping():
    content = render_transcript(
        make_transcript("a & b < c"), "vtt", RenderOptions(SubtitleOptions(max_line_width=9))
    )
    assert content.splitlines()[3] == "a &amp; b &lt; c"


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)"])
def test_render_transcript_tsv_prefixes_a_formula(text):
    assert (
        render_transcript(make_transcript(text), "tsv").splitlines()[1].split("\t")[2] == f"'{text}"
    )


def test_render_transcript_tsv_quotes_a_cell_that_starts_with_a_quotation_mark():
    content = render_transcript(make_transcript('"=1+1', "next"), "tsv")
    rows = list(csv.reader(io.StringIO(content), delimiter="\t"))
    assert [row[2] for row in rows] == ["text", '"=1+1', "next"]


TOKENS = ["<i>", "&", "&lt;", "=1", '"', "-->", "\n\n", "\t", "go", " ", "7"]


@given(st.lists(st.sampled_from(TOKENS), min_size=1), st.sampled_from(["srt", "vtt", "tsv", "txt"]))
def test_render_transcript_output_is_read_back_as_the_same_hypothesis(
    tmp_path_factory, tokens, format_name
):
    text = "".join(tokens) + " end"
    directory = tmp_path_factory.mktemp("hypotheses")
    (directory / f"a.{format_name}").write_text(
        render_transcript(make_transcript(text), format_name)
    )
    [hypothesis] = read_hypotheses(directory)[""]
    assert hypothesis.text == " ".join(text.split())
