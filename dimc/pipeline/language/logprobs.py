"""Writes log probabilities with the texts of their tokens, as OpenAI's routes give them."""

import math
from typing import Any

from dimc.pipeline.text import Tokenizer
from dimc.runtime.generation.logprobs import Logprobs

_LEAST = -9999.0  # JSON has no infinity.


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _LEAST


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """Return the text of one token.

    A part of a character is written as its bytes, so that no two such tokens look alike.
    """
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def described(tokenizer: Tokenizer, logprobs: Logprobs) -> dict[str, Any]:
    """A token with its `logprob`, its `bytes`, and in `top_logprobs` the same of the likeliest tokens."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": token_text(tokenizer, token),
            "logprob": finite(logprob),
            "bytes": [*tokenizer.token_bytes(token)],
        }

    return entry(logprobs.token, logprobs.logprob) | {"top_logprobs": [entry(*each) for each in logprobs.top.items()]}
