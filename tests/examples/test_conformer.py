from pathlib import Path

import numpy as np
import pytest

import dimc
from tests.support.suite import assert_rows, load, random_rows

EXAMPLE = Path(__file__).parents[2] / "examples" / "conformer.py"


@pytest.mark.thorough
def test_one_artifact_matches_numpy_from_no_sample_to_half_a_minute():
    with pytest.warns(UserWarning, match="random"):
        compiled = load(dimc.compile(EXAMPLE))
        interpreted = dimc.interpret(EXAMPLE)
    rows = random_rows([0, 1, 399, 400, 16_000, 480_000])
    result = compiled.recognize(audio=rows)
    assert result.lengths("log_probs").tolist() == [0, 0, 0, 1, 25, 750]
    for number, row in enumerate(rows):
        alone = interpreted.recognize(audio=[row])
        assert_rows(result.rows("log_probs")[number : number + 1], alone.rows("log_probs"), 1e-4)
        np.testing.assert_array_equal(result.rows("labels")[number], alone["labels"][0])
