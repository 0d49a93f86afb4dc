"""The files that an artifact of a checkpoint carries for `dimc.Pipeline`. This is a stored format.

They are a zip archive just before the trailer, where a reader that does not know of them does not look.
"""

import io
import zipfile
from collections.abc import Mapping

SETTINGS = "pipeline.json"
TOKENIZER = "tokenizer.json"
SENTENCE_PIECES = "sentencepiece.model"  # If it is there, it splits texts, and the tokenizer only numbers the pieces.


def zipped(files: Mapping[str, bytes]) -> bytes:
    """Zip the files without dates, so that a build is reproducible."""
    if not files:
        return b""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, contents in files.items():
            archive.writestr(zipfile.ZipInfo(name), contents, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def unzipped(contents: bytes) -> dict[str, bytes]:
    if not contents:
        return {}
    with zipfile.ZipFile(io.BytesIO(contents)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
