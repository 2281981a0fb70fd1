"""Detection of corrupt data between packets, for the formats whose demuxers do not report it."""

import re
from collections.abc import Iterable, Iterator

import av

MAX_MATROSKA_OVERHEAD_BYTES = 1000  # An intact file has at most this between two packets.
# The maximum frame size of each raw bitstream format. These formats have no timestamps.
MAX_FRAME_BYTES = {"mp3": 2881, "aac": 8191, "ac3": 3840, "eac3": 4096}
# This matches the start of an ID3v2 (with its size field as group 1), ID3v1 or APE tag.
METADATA_TAG_PATTERN = re.compile(
    rb"ID3[\2-\4]\0.([\0-\x7f]{4})|^TAG(?!.{125}ID3)|APETAGEX", re.DOTALL
)


def mark_skipped_data(packets: Iterable[av.Packet], stream: av.AudioStream) -> Iterator[av.Packet]:
    """Yield the packets of `stream`, with `is_corrupt` set on the first one after skipped data.

    After corrupt data the Matroska demuxer skips to the next cluster, which only the packets' byte
    offsets reveal.

    Args:
        packets: The packets of all the streams of a Matroska file.
        stream: The stream to select.
    """
    end_offset = None
    has_skipped_data = False
    for packet in packets:
        if packet.pos is not None:
            if end_offset is not None and packet.pos - end_offset > MAX_MATROSKA_OVERHEAD_BYTES:
                has_skipped_data = True
            end_offset = max(packet.pos, end_offset or 0) + packet.size
        if packet.stream.index == stream.index:
            packet.is_corrupt = has_skipped_data
            has_skipped_data = False
            yield packet


def estimate_timestamps(
    packets: Iterable[av.Packet], max_frame_bytes: int, file_content: bytes | None
) -> Iterator[av.Packet]:
    """Correct the timestamps of a raw bitstream for the data in it that is not audio.

    Corrupt data gets the duration of audio of the same size, and a metadata tag gets none.

    Args:
        packets: The demuxer's packets, whose timestamps only count frames.
        max_frame_bytes: The size above which a packet is not an audio frame.
        file_content: The entire file, if the demuxer omits invalid data from its packets.

    Yields:
        The packets, with `pts` corrected and with `is_corrupt` set where data is corrupt.
    """
    header_length = 3 if file_content else 2  # All the frames of a stream share these bytes.
    audio_byte_count = 0
    audio_ticks = 0
    correction_ticks = 0
    end_offset = 0
    tag_end_offset = 0
    previous_header = b""
    for packet in packets:
        content = bytes(packet)
        if packet.pts is None or not content:
            yield packet
            continue
        start_offset = packet.pos or end_offset
        packet_ticks = packet.duration or 0
        invalid_bytes = b""
        if file_content and end_offset:
            start_offset = file_content.find(content, end_offset)
            if start_offset < 0:  # The demuxer assembled this packet from corrupt data.
                correction_ticks -= packet_ticks
                continue
            invalid_bytes = file_content[end_offset:start_offset]
        end_offset = start_offset + len(content)

        header = content[:header_length]
        is_inside_tag = start_offset < tag_end_offset
        is_header_valid = previous_header in (b"", header)
        previous_header = header
        if len(content) <= max_frame_bytes and is_header_valid and not is_inside_tag:
            audio_byte_count += len(content)
            audio_ticks += packet_ticks
        else:
            invalid_bytes += content
            correction_ticks -= packet_ticks

        if invalid_bytes:
            tag_match = METADATA_TAG_PATTERN.search(invalid_bytes)
            if tag_match:
                previous_header = b""
                if not file_content:  # Otherwise no packet holds the rest of the tag.
                    tag_size = _decode_synchsafe_integer(tag_match[1] or b"")
                    tag_end_offset = max(end_offset, start_offset + tag_match.end() + tag_size)
            elif is_inside_tag:
                previous_header = b""
            elif audio_byte_count:
                correction_ticks += len(invalid_bytes) * audio_ticks // audio_byte_count
                packet.is_corrupt = True
        packet.pts += correction_ticks
        yield packet


def _decode_synchsafe_integer(encoded_bytes: bytes) -> int:
    """Decode an ID3v2 size field, which is big-endian with seven bits in each byte."""
    value = 0
    for byte in encoded_bytes:
        value = (value << 7) + byte
    return value
