"""The time to read published example files, compared with LENS and at ten times the size."""

import functools
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import lensjax as lj
from benchmarks.lens import get_min_seconds, run_script
from benchmarks.measurement import REPEAT_COUNT, measure_min_seconds
from benchmarks.workloads import get_reference_directory
from lensjax.formats.files import read_file_bytes

LARGEST_FILE_NAME = "chang-reading.ex.gz"
FILE_NAMES = (
    LARGEST_FILE_NAME,
    "pmsp-words.ex.gz",
    "hand-digits.trn.bex.gz",
    "hand-digits.tst.bex.gz",
)
MANIFEST_PATH = Path(__file__).parents[1] / "tests" / "formats" / "recorded" / "published.json"


def measure_lensjax(
    path: Path, read_options: Mapping[str, object], repeat_count: int = REPEAT_COUNT
) -> float:
    read_fn = functools.partial(lj.read_examples, path, **read_options)
    return measure_min_seconds(read_fn, repeat_count)


def measure_lens(lens_commands: Sequence[str], path: Path, directory: Path) -> float:
    timed_load = (
        f"set start [clock microseconds]\nloadExamples {{{path}}} -s timed\n"
        'puts "=microseconds [expr {[clock microseconds] - $start}]"\ndeleteExampleSets timed\n'
    )
    script = timed_load * (REPEAT_COUNT + 1) + "exit\n"
    return get_min_seconds([run_script(command, script, directory) for command in lens_commands])


def write_scaled_files(path: Path, output_directory: Path) -> tuple[Path, Path]:
    """Write a decompressed copy of a text file, and a copy with its examples repeated ten times."""
    text = read_file_bytes(path)
    body = text[text.index(b"freq:") :]
    base_path, scaled_path = output_directory / "base.ex", output_directory / "scaled.ex"
    base_path.write_bytes(text)
    scaled_path.write_bytes(text + body * 9)
    return base_path, scaled_path


def run_benchmark(lens_commands: Sequence[str]) -> None:
    data_directory = get_reference_directory() / "data"
    options_by_file = {
        entry["file"]: {key: entry[key] for key in ("inputs", "targets", "rename")}
        for entry in json.loads(MANIFEST_PATH.read_text())
    }
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for name in FILE_NAMES:
            seconds = measure_lensjax(data_directory / name, options_by_file[name])
            line = f"{name}: {seconds:.3f} s"
            if lens_commands:
                lens_seconds = measure_lens(lens_commands, data_directory / name, directory)
                line += f", LENS {lens_seconds:.3f} s: {seconds / lens_seconds:.2f} times as long"
            print(line, flush=True)

        read_options = options_by_file[LARGEST_FILE_NAME]
        text_paths = write_scaled_files(data_directory / LARGEST_FILE_NAME, directory)
        binary_paths = [path.with_suffix(".bex") for path in text_paths]
        for text_path, binary_path in zip(text_paths, binary_paths, strict=True):
            lj.write_examples(binary_path, lj.read_examples(text_path, **read_options))
        for file_format, paths in (("text", text_paths), ("binary", binary_paths)):
            base_seconds, scaled_seconds = (
                measure_lensjax(path, read_options, repeat_count=2) for path in paths
            )
            print(
                f"{LARGEST_FILE_NAME} as {file_format}: {base_seconds:.3f} s; ten times its size: "
                f"{scaled_seconds:.3f} s ({scaled_seconds / base_seconds:.1f} times as long)"
            )
