import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile("kzoo", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("kzoo")


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public data sets."""
    if not os.environ.get("KZOO_DATA"):
        pytest.skip("set KZOO_DATA to the folder of data sets")
    return Path(os.environ["KZOO_DATA"])


@pytest.fixture(scope="session")
def hub():
    """Downloads one file of a Hugging Face model: hub(name, filename) -> path."""
    if not os.environ.get("KZOO_HUB"):
        pytest.skip("set KZOO_HUB=1 to run tests that download from huggingface.co")
    from huggingface_hub import hf_hub_download

    return lambda name, filename: Path(hf_hub_download(name, filename))
