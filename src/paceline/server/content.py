"""The parts of a message's content in all three APIs, and the text that the model gets for them."""

import base64
import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import Tag

from paceline.server.errors import bad_request
from paceline.server.fields import Items, NestedObject, by_type, note_passed_over

_MEDIA = {"image": "An image", "audio": "Some audio", "video": "A video", "file": "A file", "document": "A document"}
_TEXT_MEDIA_TYPE = re.compile(r"text/|application/(json|xml|yaml)\b")
_THINKING_TYPES = ("thinking", "redacted_thinking")


class Part(NestedObject):
    """A part of a message. A client's record of the model's thinking adds no text."""

    type: str
    text: str | None = None
    refusal: str | None = None
    tool_name: str | None = None  # of a tool that a client's search has found

    @property
    def media(self) -> str | None:
        """What the part has that is not text, in words that can begin a sentence."""
        return next((words for word, words in _MEDIA.items() if word in self.type), None)

    def as_text(self) -> str | None:
        if self.type in _THINKING_TYPES:
            return None
        if self.media:
            return f"[{self.media} was left out, since this model reads only text.]"
        text = self.text if self.text is not None else self.refusal or self.tool_name
        if text is None:
            note_passed_over("part of type", self.type)
        return text


class Attachment(Part):
    """A part that holds a text of its own, or else media."""

    title: str | None = None

    @property
    def media(self) -> str | None:
        return super().media if (body := self._body()) is None else _first_media(body)

    def as_text(self) -> str | None:
        if (body := self._body()) is None:
            return super().as_text()
        heading = [f"{label}: {value}" for label, value in self._labels().items() if value]
        return "\n".join(["<document>", *heading, joined_text(body), "</document>"])

    def _body(self) -> str | Sequence[Part] | None:
        raise NotImplementedError

    def _labels(self) -> dict[str, str | None]:
        raise NotImplementedError


class DocumentSource(NestedObject):
    type: str = ""
    media_type: str = ""
    data: str | None = None
    content: str | Items[Part] | None = None


class Document(Attachment):
    source: DocumentSource
    context: str | None = None

    def _body(self) -> str | Sequence[Part] | None:
        source = self.source
        if source.type == "base64":
            return _decoded(source.media_type, source.data or "")
        return source.data if source.type == "text" else source.content

    def _labels(self) -> dict[str, str | None]:
        return {"Title": self.title, "Context": self.context}


class SearchResult(Attachment):
    source: str | None = None
    content: str | Items[Part]

    def _body(self) -> str | Sequence[Part]:
        return self.content

    def _labels(self) -> dict[str, str | None]:
        return {"Title": self.title, "Source": self.source}


class FileFields(NestedObject):
    filename: str | None = None
    file_data: str | None = None  # a data: URL


class File(Attachment, FileFields):
    file: FileFields | None = None  # Chat Completions has the fields here, and Responses in the part itself.

    def _body(self) -> str | None:
        media_type, _, data = ((self.file or self).file_data or "").partition(";base64,")
        return _decoded(media_type.removeprefix("data:"), data)

    def _labels(self) -> dict[str, str | None]:
        return {"Title": (self.file or self).filename}


# A union with these has the type of its other parts under the tag "Other".
Attachments = (
    Annotated[Document, Tag("Document")] | Annotated[SearchResult, Tag("Result")] | Annotated[File, Tag("File")]
)
PART_BY_TYPE = by_type(document="Document", search_result="Result", file="File", input_file="File")
Content = str | Items[Annotated[Attachments | Annotated[Part, Tag("Other")], PART_BY_TYPE]]


def joined_text(content: str | Sequence[Part] | None) -> str:
    """Returns a content as one string, with a placeholder for any media."""
    if isinstance(content, str | None):
        return content or ""
    return "\n".join(text for part in content if (text := part.as_text()) is not None)


def refuse_media(content: str | Sequence[Part] | None, path: str) -> None:
    """This is for what the user has just sent. Clients keep earlier media in the history, where it must not block."""
    for index, part in enumerate(() if isinstance(content, str | None) else content):
        if part.media:
            field = f"{path}[{index}].type"
            raise bad_request(field, f"{field}: only text is supported; leave out images, audio, video and PDF files")


def _first_media(content: str | Sequence[Part]) -> str | None:
    return None if isinstance(content, str) else next((part.media for part in content if part.media), None)


def _decoded(media_type: str, data: str) -> str | None:
    """Returns None for anything but UTF-8 text."""
    try:
        return base64.b64decode(data).decode("utf-8-sig") if _TEXT_MEDIA_TYPE.match(media_type) else None
    except ValueError:
        return None
