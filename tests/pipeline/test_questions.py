"""An answer's span and score, from logits that are set by hand."""

import numpy as np
import pytest

import dimc
from dimc.driver.pretrained import OpenCheckpoint
from dimc.pipeline.processor import Processor
from dimc.pipeline.questions import Question
from tests.support.tiny_checkpoints import recording, write_checkpoint

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "who", "the", "cafe", "own", "##er", "##s", ",", "京", "都"]


@pytest.fixture
def folder(tmp_path):
    (write_checkpoint(recording("bert-answers"), tmp_path) / "vocab.txt").write_text("\n".join(PIECES))
    return tmp_path


def asked(folder, context, question="who"):
    return Question(Processor(OpenCheckpoint(str(folder)).assets), question, context)


def favouring(window, first, last):
    return np.log([[1 + 8 * (PIECES[each] == piece) for piece in (first, last)] for each in window.ids])


@pytest.mark.fast
@pytest.mark.parametrize(
    ("first", "last", "answer"),
    [("cafe", "##er", "Café  owners"), ("##s", "##s", "owners"), (",", "京", ",\n京"), ("[UNK]", "[UNK]", "xyz")],
)
def test_a_span_is_of_whole_words(first, last, answer, folder):
    context = " The Café  owners,\n京都 xyz"
    question = asked(folder, context)
    result = question.answer([favouring(each, first, last) for each in question.windows], 15)
    start = context.index(answer)
    # Nine tokens and [CLS] have a weight of 1 each, and one has 8 more.
    assert result == {"answer": answer, "start": start, "end": start + len(answer), "score": pytest.approx(1 / 4)}


@pytest.mark.fast
@pytest.mark.parametrize("before", [0, 15, 23, 60])
def test_a_long_context_is_read_in_windows(before, folder):
    question = asked(folder, "the " * before + "cafe own" + " the" * (60 - before))
    assert max(len(each.ids) for each in question.windows) == 20
    result = question.answer([favouring(each, "cafe", "own") for each in question.windows], 15)
    assert (result["answer"], result["start"]) == ("cafe own", 4 * before)


@pytest.mark.fast
@pytest.mark.parametrize(("question", "context", "message"), [("who", " ", "empty"), ("who " * 17, "the", "too few")])
def test_a_question_without_room_or_context(question, context, message, folder):
    with pytest.raises(dimc.DimcError, match=message):
        asked(folder, context, question)


@pytest.mark.thorough
def test_a_batch_gives_what_each_question_gives_alone(folder):
    dimc.compile(folder).save(folder / "model.vmfb")
    pipeline = dimc.Pipeline(folder / "model.vmfb")
    pairs = [("who", "the cafe owners, " * 9), ("who owns", "京都 cafe")]
    for together, pair in zip(pipeline.answer(pairs), pairs, strict=True):
        assert together == pytest.approx(pipeline.answer(pair), abs=1e-5)
        assert together["answer"] == pair[1][together["start"] : together["end"]] != ""
    with pytest.raises(dimc.DimcError, match="a question and its context"):
        pipeline.answer("who")
