"""What a drafter knows of its own tokenizer, and of those of its targets."""

import hashlib
from collections.abc import Callable
from functools import cache

from paceline.errors import first_line
from paceline.loader.fingerprint import Fingerprint
from paceline.spec_decode.remote import wire
from paceline.spec_decode.translation import TokenizerData, Translation, Vocabulary

_MAX_CACHED = 8


class Vocabularies:
    """Indexing a tokenizer stalls the drafter for a second or two, so the latest translations are kept."""

    def __init__(self, fingerprint: Fingerprint, own_tokenizer: Callable[[], TokenizerData]) -> None:
        self.fingerprint = fingerprint
        self._own_vocabulary = cache(lambda: Vocabulary(own_tokenizer()))
        self._translations: dict[bytes, Translation] = {}  # By a digest of the whole message, the oldest first.

    def translation(self, message: wire.TokenizerMessage) -> Translation:
        key = hashlib.sha256(wire.encode(message)).digest()
        if not (translation := self._translations.pop(key, None)):
            try:
                translation = Translation.between(Vocabulary(wire.unpack_tokenizer(message)), self._own_vocabulary())
            except ValueError as error:
                cause = first_line(error)[:200]
                raise wire.WireError(f"the tokenizers differ, and one cannot be translated ({cause!r})") from error
        self._translations[key] = translation
        if len(self._translations) > _MAX_CACHED:
            del self._translations[next(iter(self._translations))]
        return translation
