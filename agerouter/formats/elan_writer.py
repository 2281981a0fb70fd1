"""Write ELAN's annotation format, version 3.0."""

from __future__ import annotations

import itertools
import mimetypes
import os
from pathlib import PurePath
from typing import TYPE_CHECKING
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from agerouter.formats.base import RenderOptions
from agerouter.formats.participants import TimedText, list_participants
from agerouter.formats.tiers import UTTERANCE_TIER_SUFFIX, WORD_TIER_SUFFIX

if TYPE_CHECKING:
    from agerouter.types.transcript import Transcript

# A tier has no attribute for these, so the header has a property for each participant.
AGE_PROPERTY_PREFIX = "age of "
ROLE_PROPERTY_PREFIX = "role of "
DOCUMENT_ATTRIBUTES = {
    "AUTHOR": "agerouter",
    "DATE": "1970-01-01T00:00:00Z",  # is required; a constant keeps the output reproducible
    "FORMAT": "3.0",
    "VERSION": "3.0",
    "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
    "xsi:noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv3.0.xsd",
}
WORD_CONSTRAINT = "Included_In"  # words lie within their utterance, and may have pauses between


def render_elan(transcript: Transcript, options: RenderOptions) -> str:
    """Return EAF with a tier of utterances, and a dependent one of words, for each speaker."""
    document = Element("ANNOTATION_DOCUMENT", DOCUMENT_ATTRIBUTES)
    header = SubElement(document, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    if options.media_path:
        SubElement(header, "MEDIA_DESCRIPTOR", _describe_media(options.media_path))
    time_order = SubElement(document, "TIME_ORDER")
    annotation_numbers = itertools.count(1)

    def add_annotation(tier: Element, item: TimedText) -> None:
        number = next(annotation_numbers)
        attributes = {"ANNOTATION_ID": f"a{number}"}
        for index, milliseconds in enumerate((item.start_ms, item.end_ms), 1):
            slot_id = f"ts{len(time_order) + 1}"
            SubElement(time_order, "TIME_SLOT", TIME_SLOT_ID=slot_id, TIME_VALUE=str(milliseconds))
            attributes[f"TIME_SLOT_REF{index}"] = slot_id
        annotation = SubElement(SubElement(tier, "ANNOTATION"), "ALIGNABLE_ANNOTATION", attributes)
        SubElement(annotation, "ANNOTATION_VALUE").text = item.text

    def add_property(name: str, value: str) -> None:
        SubElement(header, "PROPERTY", NAME=name).text = value

    for participant in list_participants(transcript, options):
        name = participant.name
        add_property(ROLE_PROPERTY_PREFIX + name, participant.role)
        if participant.age_text:
            add_property(AGE_PROPERTY_PREFIX + name, participant.age_text)
        tier_id = name + UTTERANCE_TIER_SUFFIX
        tier = _add_tier(document, tier_id, "utterance", PARTICIPANT=name)
        for utterance in participant.utterances:
            add_annotation(tier, utterance)
        if participant.words:
            word_tier_id = name + WORD_TIER_SUFFIX
            tier = _add_tier(document, word_tier_id, "word", PARTICIPANT=name, PARENT_REF=tier_id)
            for word in participant.words:
                add_annotation(tier, word)
    add_property("lastUsedAnnotationId", str(next(annotation_numbers) - 1))
    time_order[:] = sorted(time_order, key=lambda slot: int(slot.attrib["TIME_VALUE"]))
    _add_linguistic_type(document, "utterance")
    _add_linguistic_type(document, "word", CONSTRAINTS=WORD_CONSTRAINT)
    SubElement(document, "CONSTRAINT", STEREOTYPE=WORD_CONSTRAINT, DESCRIPTION="Within the parent")
    indent(document)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(document, encoding="unicode")}\n'


def _describe_media(path: PurePath) -> dict[str, str]:
    """Link `path` as it is: ELAN tries the relative URL if the other one does not open."""
    url = quote(os.fsencode(path.as_posix()), safe="/:")
    mime_type, _ = mimetypes.guess_type(f"media{path.suffix}")
    return {
        "MEDIA_URL": f"file:///{url}" if path.is_absolute() else f"file:///{PurePath(url).name}",
        "RELATIVE_MEDIA_URL": url if url.startswith("../") or path.is_absolute() else f"./{url}",
        "MIME_TYPE": mime_type or "audio/*",
    }


def _add_tier(document: Element, tier_id: str, type_id: str, **attributes: str) -> Element:
    return SubElement(document, "TIER", attributes, TIER_ID=tier_id, LINGUISTIC_TYPE_REF=type_id)


def _add_linguistic_type(document: Element, type_id: str, **attributes: str) -> None:
    attributes |= {"LINGUISTIC_TYPE_ID": type_id, "TIME_ALIGNABLE": "true"}
    SubElement(document, "LINGUISTIC_TYPE", attributes)
