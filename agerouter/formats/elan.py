"""ELAN's annotation format, EAF."""

from __future__ import annotations

from dataclasses import replace
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING
from urllib.parse import unquote

from agerouter.errors import ManifestError
from agerouter.formats.base import TranscriptFormat
from agerouter.formats.elan_writer import AGE_PROPERTY_PREFIX, render_elan
from agerouter.formats.lines import TranscriptLine, TranscriptSource
from agerouter.formats.tiers import Tier, select_speech

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element


def read_elan(source: TranscriptSource) -> list[TranscriptLine]:
    """Return the lines of the speech tiers of `source`, timed relative to its recording.

    Raises:
        ManifestError: If the speech tiers or the time origin are ambiguous.
    """
    from xml.etree import ElementTree

    document = ElementTree.fromstring(source.path.read_bytes().lstrip())
    lines_by_id = _read_aligned_annotations(document, _get_time_origin(source, document))
    parent_ids = {
        element.attrib["ANNOTATION_ID"]: element.attrib["ANNOTATION_REF"]
        for element in document.iter("REF_ANNOTATION")
    }
    tier_elements = {element.attrib["TIER_ID"]: element for element in document.iter("TIER")}
    tiers = []
    for name, element in tier_elements.items():
        # The subdivisions of one aligned annotation have no times, and are joined.
        texts_by_id: dict[str, list[str]] = {}
        for annotation in element.iterfind("ANNOTATION/*"):
            aligned_id = annotation.attrib["ANNOTATION_ID"]
            for _ in tier_elements:  # a chain of references passes through each tier at most once
                aligned_id = parent_ids.get(aligned_id, aligned_id)
            text = annotation.findtext("ANNOTATION_VALUE") or ""
            texts_by_id.setdefault(aligned_id, []).append(text)
        lines = [
            replace(lines_by_id[aligned_id], text=" ".join(texts))
            for aligned_id, texts in texts_by_id.items()
        ]
        parent_name = element.get("PARENT_REF", "")
        parent_element = tier_elements.get(parent_name, element)
        participant = element.get("PARTICIPANT") or parent_element.get("PARTICIPANT", "")
        tiers.append(Tier(name, lines, participant.strip(), parent_name))
    properties = {element.get("NAME"): element.text for element in document.iter("PROPERTY")}
    return [
        replace(line, age=properties.get(f"{AGE_PROPERTY_PREFIX}{line.speaker}"))
        for line in select_speech(source, tiers)
    ]


def _read_aligned_annotations(document: Element, origin_ms: int) -> dict[str, TranscriptLine]:
    """Return a line without text for each annotation id. An unaligned slot gives no time."""
    seconds_by_slot = {}
    for slot in document.iter("TIME_SLOT"):
        milliseconds = slot.get("TIME_VALUE")
        if milliseconds:
            seconds_by_slot[slot.get("TIME_SLOT_ID")] = max(0, int(milliseconds) + origin_ms) / 1000
    return {
        annotation.attrib["ANNOTATION_ID"]: TranscriptLine(
            "",
            seconds_by_slot.get(annotation.get("TIME_SLOT_REF1")),
            seconds_by_slot.get(annotation.get("TIME_SLOT_REF2")),
        )
        for annotation in document.iter("ALIGNABLE_ANNOTATION")
    }


def _get_time_origin(source: TranscriptSource, document: Element) -> int:
    """Return the time in the recording, in milliseconds, at which the annotations' clock starts."""
    descriptors = list(document.iter("MEDIA_DESCRIPTOR"))
    audio_name = PureWindowsPath(source.audio_name)  # compares without case, on either separator

    def get_media_path(descriptor: Element) -> PureWindowsPath:
        return PureWindowsPath(PureWindowsPath(unquote(descriptor.get("MEDIA_URL", ""))).name)

    matching_descriptors = [item for item in descriptors if get_media_path(item) == audio_name]
    audio_descriptors = [
        item for item in descriptors if item.get("MIME_TYPE", "").startswith("audio")
    ]
    candidates = matching_descriptors or audio_descriptors or descriptors
    origins = {int(descriptor.get("TIME_ORIGIN") or 0) for descriptor in candidates}
    if len(origins) > 1:
        raise ManifestError(
            f"{source.path}: its media files have different TIME_ORIGIN values, and none is "
            f"{source.audio_name!r}; link that file in ELAN"
        )
    return next(iter(origins), 0)


ELAN_FORMAT = TranscriptFormat(
    "eaf",
    render=render_elan,
    read_reference=read_elan,
    reference_priority=50,
    is_response_format=False,
    is_default=False,
)
