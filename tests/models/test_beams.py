"""A checkpoint's beam finds the text that transformers finds, which sets ended hypotheses aside."""

import pytest

import dimc
from tests.support.suite import load
from tests.support.tiny_checkpoints import BEAM_TOKENS, BEAMS, PROMPTS, recording, write_checkpoint

pytestmark = pytest.mark.thorough_if_compiled


def checkpoint(folder, name):
    recorded = recording("t5-beams")
    recorded["files"]["generation_config.json"] |= BEAMS[name]
    return write_checkpoint(recorded, folder), recorded["results"][name]


def found(model, most=BEAM_TOKENS):
    return [row.tolist() for row in model.generate_beam(prompt=PROMPTS, max_new_tokens=most).rows("tokens")]


@pytest.mark.fast
@pytest.mark.parametrize("name", BEAMS)
def test_each_option(tmp_path, name):
    folder, expected = checkpoint(tmp_path, name)
    model = dimc.interpret(folder)
    assert found(model) == expected
    assert found(model, 0) == [[]] * len(PROMPTS)


def test_compiled(tmp_path):
    folder, expected = checkpoint(tmp_path, "usual")
    assert found(load(dimc.compile(folder))) == expected
