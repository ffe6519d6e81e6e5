import pytest

from tests.chat.models import MARKERS
from tests.checkpoints import byte_tokenizer, write_checkpoint


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """One whose markers are plain text, and one whose markers are tokens."""
    folders = [
        write_checkpoint(tmp_path_factory.mktemp("m"), vocab_size=280, max_position_embeddings=2048) for _ in "ab"
    ]
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(MARKERS)
    tokenizer.save_pretrained(folders[1])
    return folders
