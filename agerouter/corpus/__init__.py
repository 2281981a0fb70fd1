"""Utterances, manifests, hypothesis files and speaker splits."""

from agerouter.corpus.manifest import InputError, Manifest, read_manifest, write_manifest
from agerouter.corpus.utterance import Utterance

__all__ = ["InputError", "Manifest", "Utterance", "read_manifest", "write_manifest"]
