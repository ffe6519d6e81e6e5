import codecs

import pytest

from paceline.errors import FileError
from paceline.utils.textfiles import decode_text, read_json_lines, read_text

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, line_end):
    text = '\n{"a": "é\u2028🦊"}\n  \n{"b": 2}'
    path = tmp_path / "file"
    path.write_bytes(text.replace("\n", line_end).encode(encoding))
    assert read_text(path) == text
    assert [(line.number, line.fields) for line in read_json_lines(path)] == [(2, {"a": "é\u2028🦊"}), (4, {"b": 2})]


def test_a_bad_line_spoils_no_other(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b'{"a": "caf\xe9"}\n{"a":\n[1]\n' + b"[" * 100_000 + b'\n\xef\xbb\xbf{"b": 1}\n')
    lines = list(read_json_lines(path))
    for line, words in zip(lines, ["UTF-8", "not valid JSON", "not a JSON object", "nested too deeply"], strict=False):
        assert words in line.error
    assert (lines[4].fields, lines[4].error) == ({"b": 1}, None)


@pytest.mark.parametrize("data", [b"one\ncaf\xe9", "one\ntwo".encode("utf-16")[:-1]])
def test_text_in_an_unknown_encoding_is_refused_by_line(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(FileError, match=r"line 2 .* save it as UTF-8"):
        read_text(tmp_path / "file")


@pytest.mark.parametrize(
    ("encoding", "damage"),
    [("utf-8-sig", b"\xe9"), ("utf-8", b"\0"), ("utf-16", b"\xd8\xd8"), ("utf-32", b"\xff\xff\xff\xff")],
)
def test_damage_spoils_only_its_line_in_every_encoding(tmp_path, encoding, damage):
    encoder = codecs.getincrementalencoder(encoding)()
    data = encoder.encode('{"a": 1}\n{"b": "') + damage + encoder.encode('"}\n{"c": 3}\n{"d": "🦊')
    (tmp_path / "file").write_bytes(data[:-1])
    lines = list(read_json_lines(tmp_path / "file"))
    assert [line.fields for line in lines] == [{"a": 1}, {}, {"c": 3}, {}]
    assert [line.number for line in lines if "UTF-8" in (line.error or "")] == [2, 4]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["", "a", "一个", "Привет", "1 +AGE- ~{x~}", "\x1b[31mred", "\ufffd"])
def test_utf_8_and_marked_files_are_read_whatever_they_say(encoding, text):
    assert decode_text(text.encode(encoding), "the prompt") == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["一个 function\n", "\u3000这是 chapter 1", "请用 Python", "Привет, мир"])
def test_unmarked_utf_16_that_cannot_be_told_is_refused_and_not_misread(encoding, text):
    with pytest.raises(FileError, match="byte-order mark; save it as UTF-8"):
        decode_text(text.encode(encoding), "the prompt")
