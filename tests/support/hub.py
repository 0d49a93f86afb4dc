"""For the tests that need a model from Hugging Face."""

import pytest
from huggingface_hub import errors, hf_hub_download


def require_hub(repository, file):
    try:
        hf_hub_download(repository, file)
    except errors.LocalEntryNotFoundError:
        pytest.skip("Hugging Face cannot be reached")
