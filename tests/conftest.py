import functools
import os

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import pytest
from hypothesis import settings

from tests.support.corpus import write_corpus
from tests.support.tiny_models import write_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny checkpoint by name, written once. Tests must not change it."""
    return functools.cache(lambda name: write_model(name, tmp_path_factory.mktemp("models") / name))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The awkward data file, with images or without."""
    return functools.cache(lambda vision: write_corpus(tmp_path_factory.mktemp("corpus"), vision))
