"""Files that are not text, given where text is wanted."""

import gzip
import io
import zipfile

import pytest

from blockdraft import BlockdraftError
from blockdraft.cli import documents
from blockdraft.text.prompts.rows import file_rows


def zipped(*names):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, "<xml/>")
    return data.getvalue()


FILES = {
    "a PDF; extract its text": b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n",  # All ASCII.
    "a spreadsheet; save it as CSV": zipped("[Content_Types].xml", "xl/workbook.xml"),
    "an office document": zipped("[Content_Types].xml", "word/document.xml"),
    "an Excel or Word file": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
    "a ZIP archive": zipped("prompts.csv"),
    "compressed; unpack": gzip.compress(b"Hi", mtime=0),
}


@pytest.mark.parametrize("message", FILES)
def test_a_file_is_named_by_its_contents(tmp_path, message):
    (path := tmp_path / "prompts.csv").write_bytes(FILES[message])
    with pytest.raises(BlockdraftError, match=rf"prompts\.csv is {message}"):
        next(file_rows(path))
    with pytest.raises(BlockdraftError, match=rf"prompts\.csv is {message}"):
        documents.read_document(str(path))


def test_a_large_pdf_is_not_merely_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_MOST_BYTES", 9)
    (path := tmp_path / "a.pdf").write_bytes(b"%PDF-1.7 and much more")
    with pytest.raises(BlockdraftError, match="is a PDF"):
        documents.read_document(str(path))


@pytest.mark.parametrize("text", ["PK is a penalty kick", "%PDF files begin so", "GIF89a is old"])
def test_text_about_such_files_is_text(tmp_path, text):
    (path := tmp_path / "a.txt").write_text(text)
    assert documents.read_document(str(path)) == text
