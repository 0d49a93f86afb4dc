"""What a client may ask of the server. Times are in seconds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """The limits on one request, and the server's timeouts."""

    body_bytes: int = 2**26
    tokens: int = 2**19
    characters: int = 2**21
    texts: int = 2048
    truncates: bool = False  # Whether a text that is too long to embed is cut, unless its request says otherwise.
    audio_seconds: float = 1800
    request_seconds: float = 300
    # For headers or a body to arrive, and for a client to read anything of its response.
    stall_seconds: float = 30
    shutdown_seconds: float = 25
