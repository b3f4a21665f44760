import pytest

import prebake
from tests.support import write_jsonl


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    """The folder of a tiny SmolVLM's tokenizer and processor."""
    from tests.images.families import save_processor

    return save_processor("smolvlm", tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture
def prepare(tmp_path, smolvlm, threaded_workers):
    """prepare(records, **settings) writes the records beside the test's images, and prepares them."""

    def run(records, out="out", **settings):
        given = write_jsonl(tmp_path / "chats.jsonl", records) if isinstance(records, list) else records
        return prebake.prepare(given, tmp_path / out, workers=1, **{"tokenizer": smolvlm, **settings})

    return run
