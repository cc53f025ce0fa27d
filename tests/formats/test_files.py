import bz2
import gzip
import os
import stat

import jax
import pytest

import lensjax as lj
from lensjax.formats import files
from lensjax.formats.files import FileError, decode_text, open_for_writing, read_file_bytes
from lensjax.utils.atomic_file import open_atomic

CONTENTS = b"I: 0 1 T: 1;\n" * 100
DECOMPRESSORS = {"": bytes, ".gz": gzip.decompress, ".bz2": bz2.decompress, ".GZ": gzip.decompress}


def read_first_bias(path):
    model = lj.Network([lj.Group("output", 1, "OUTPUT")]).init(jax.random.key(0))
    return lj.read_weights(path, model).weights["bias->output"]


# For each reader: a file that contains the value 0.5, and a function that returns that value.
READERS = {
    "examples": (
        b"I: 0.5;",
        lambda path: lj.read_examples(path, inputs={"input": 1})[0].inputs["input"],
    ),
    "weights": (b"1 0.5", read_first_bias),
    "outputs": (b"0 0 1 1 0 0 1 0 0.5", lambda path: lj.read_outputs(path)[0].outputs[0]),
}
parametrize_readers = pytest.mark.parametrize(
    ("contents", "read_value"), READERS.values(), ids=list(READERS)
)


def write_file(path, contents=CONTENTS):
    with open_for_writing(path) as stream:
        stream.write(contents)
    return path


@pytest.mark.parametrize("suffix", DECOMPRESSORS)
def test_suffix_selects_compression(tmp_path, suffix):
    path = write_file(tmp_path / "new" / "directory" / f"a.ex{suffix}")
    assert DECOMPRESSORS[suffix](path.read_bytes()) == CONTENTS
    assert read_file_bytes(path) == read_file_bytes(str(path)) == CONTENTS


@parametrize_readers
def test_compression_suffixes_are_tried_in_the_order_of_lens(tmp_path, contents, read_value):
    with pytest.raises(FileNotFoundError, match=r"words'"):
        read_value(tmp_path / "words")
    for suffix, value in [(".bz2", 1), (".gz", 2), ("", 3)]:
        write_file(tmp_path / f"words{suffix}", contents.replace(b"0.5", b"%d" % value))
        assert read_value(tmp_path / "words").tolist() == [[value]]


@parametrize_readers
@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2"])
def test_git_lfs_pointer_is_identified(tmp_path, contents, read_value, suffix):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    (tmp_path / f"words{suffix}").write_text(pointer)
    with pytest.raises(FileError, match=f"words{suffix} is a Git LFS pointer"):
        read_value(tmp_path / "words")


@parametrize_readers
def test_undecodable_byte_is_accepted_only_in_a_comment(tmp_path, contents, read_value):
    path = write_file(tmp_path / "words", b"# caf\xe9\r" + contents + b"\n#\xff")
    assert read_value(path).tolist() == [[0.5]]
    with pytest.raises(FileError, match=r"line 3: .*encoding="):
        read_value(write_file(path, b"# caf\xe9\r" + contents + b"\n\xa0"))


@pytest.mark.parametrize("suffix", [".gz", ".bz2"])
def test_corrupt_archive_is_rejected(tmp_path, suffix):
    path = write_file(tmp_path / f"a.ex{suffix}")
    original = path.read_bytes()
    corrupted = original[:20] + bytes([original[20] ^ 255]) + original[21:]
    for data in [CONTENTS, corrupted, *(original[:end] for end in range(len(original)))]:
        path.write_bytes(data)
        with pytest.raises(FileError, match=r"a\.ex.* is (truncated|empty)"):
            read_file_bytes(path)


@pytest.mark.parametrize("suffix", DECOMPRESSORS)
def test_empty_file_is_rejected(tmp_path, suffix):
    with pytest.raises(FileError, match="is empty"):
        read_file_bytes(write_file(tmp_path / f"a.ex{suffix}", b""))


@pytest.mark.parametrize("suffix", [".gz", ".bz2"])
def test_size_limit_applies_only_to_archives(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(files, "BASE_SIZE_LIMIT", len(CONTENTS))
    assert read_file_bytes(write_file(tmp_path / f"a{suffix}")) == CONTENTS
    assert read_file_bytes(write_file(tmp_path / "a", CONTENTS * 10)) == CONTENTS * 10
    with pytest.raises(FileError, match="decompress it first"):
        read_file_bytes(write_file(tmp_path / f"a{suffix}", CONTENTS * 10))


def test_decompression_stops_at_the_size_limit(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(bytes(2**24)) * 128)
    with pytest.raises(FileError, match=r"more than 3\d\d,\d+,\d+ bytes"):
        read_file_bytes(tmp_path / "a.gz")


def test_decoding_normalizes_line_endings_and_removes_the_byte_order_mark():
    assert decode_text("\ufeffé\r\nb\rc\n".encode(), "a.ex") == "é\nb\nc\n"


def test_non_default_encoding_must_be_specified():
    data = "tea\ncafé\n".encode("cp1252")
    assert decode_text(data, "a.ex", "cp1252") == "tea\ncafé\n"
    with pytest.raises(FileError, match=r'a\.ex, line 2: .*encoding="cp1252"'):
        decode_text(data, "a.ex")


def test_interrupted_write_preserves_the_file_and_removes_the_temporary_file(tmp_path):
    path = write_file(tmp_path / "a.ex.gz")
    with pytest.raises(KeyboardInterrupt), open_for_writing(path) as stream:
        stream.write(b"partial")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert read_file_bytes(path) == CONTENTS


def test_new_file_uses_the_umask_and_existing_file_keeps_its_mode(tmp_path):
    previous_umask = os.umask(0o027)
    try:
        path = write_file(tmp_path / "a")
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o600)
    assert stat.S_IMODE(write_file(path).stat().st_mode) == 0o600


def test_writing_follows_a_symbolic_link(tmp_path):
    link, target = tmp_path / "link", write_file(tmp_path / "other" / "target", b"old")
    link.symlink_to(target)
    write_file(link)
    assert link.is_symlink() and target.read_bytes() == CONTENTS


def test_directory_is_not_replaced(tmp_path):
    with pytest.raises(IsADirectoryError), open_atomic(tmp_path):
        pass
