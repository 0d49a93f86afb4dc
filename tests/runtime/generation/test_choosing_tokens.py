"""Sampling, against distributions worked out by hand; and text, against decoding all tokens at once."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dimc.format.sampling import NO_TOKEN
from dimc.runtime.generation.sampling import Sampler, Sampling, sampling_tables
from dimc.runtime.generation.text import Detokenizer, StopStrings
from dimc.support.sampling import sampled_tokens

pytestmark = pytest.mark.fast

NEUTRAL = {"temperature": 1, "top_k": None, "top_p": 1, "seed": 0, "repetition_penalty": 1}
NEUTRAL |= {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}
PROBS = {700: 0.4, 3: 0.2, 255: 0.2, 256: 0.15, 999: 0.05}
LOGITS = np.full(1000, -np.inf, "float32")
LOGITS[[*PROBS]] = np.log([*PROBS.values()])


def sampler(prompt=(), **options):
    return Sampler(Sampling(**NEUTRAL | options), prompt)


def choose(sampler, logits):
    (token,) = sampled_tokens(logits[None], *sampling_tables([sampler])).tolist()
    sampler.note(token)
    return token


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBS),
        ({"temperature": 0.5}, {700: 64, 3: 16, 255: 16, 256: 9, 999: 1}),
        ({"top_k": 2}, {700: 2, 3: 1}),
        ({"top_k": 900}, PROBS),
        ({"top_p": 0.5}, {700: 2, 3: 1}),
        ({"top_p": 0.85}, {700: 8, 3: 4, 255: 4, 256: 3}),
        ({"top_k": 3, "top_p": 0.7}, {700: 2, 3: 1}),
        ({"top_p": 0}, {700: 1}),
        ({"temperature": 0}, {700: 1}),
        ({"temperature": 1e-60}, {700: 1}),
        ({"logit_bias": {700: -100, 999: np.log(9)}}, {3: 4, 255: 4, 256: 3, 999: 9}),
    ],
)
def test_the_distribution(options, weights):
    own = sampler(**options)
    counts = Counter(choose(own, LOGITS) for _ in range(4000))
    assert counts.keys() == weights.keys()
    for token, weight in weights.items():
        assert counts[token] / 4000 == pytest.approx(weight / sum(weights.values()), abs=0.025)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"repetition_penalty": 2}, [1, 2, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 2, 0]),
        ({"frequency_penalty": 0.7}, [0, 1, 0, 2]),
    ],
)
def test_penalties(options, tokens):
    own = sampler([0], temperature=0, **options)
    assert [choose(own, np.float32([4, 3.5, 3])) for _ in tokens] == tokens


def test_logits_that_are_no_numbers():
    assert choose(sampler(), np.float32([1, np.nan])) == NO_TOKEN


def decode(tokens):
    """Tokens are bytes, or from 256 on special. As SentencePiece does, it drops a text's first space."""
    return bytes(each for each in tokens if each < 256).decode(errors="replace").removeprefix(" ")


@given(st.text("a é€😀"), st.integers(0, 9), st.lists(st.sampled_from([*"a é€😀".encode(), 256])))
def test_the_pieces_make_up_the_text(start, specials, tokens):
    prompt = [*f"b{start}".encode(), *[256] * specials]
    detokenizer = Detokenizer(decode, prompt)
    pieces = [*map(detokenizer.add, tokens), detokenizer.rest()]
    assert decode(prompt) + "".join(pieces) == decode(prompt + tokens)


@given(st.lists(st.text("ab", max_size=3), min_size=1), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_no_part_of_a_stop_string_gets_out(pieces, stops):
    finder = StopStrings(stops)
    seen = ""
    shown = ""
    for number, piece in enumerate(pieces, 1):
        seen += piece
        shown += finder.add(piece, is_last=number == len(pieces))
        assert finder.is_found == any(each in seen for each in stops)
        if finder.is_found:
            break
    assert shown == seen[: min((seen.index(each) for each in stops if each in seen), default=None)]
