"""Example files recorded from LENS, with the values that LENS loaded from them."""

import base64
import json
from pathlib import Path

_RECORDED_DIRECTORY = Path(__file__).parents[1] / "recorded"

# Each case covers one syntactic form, and is saved in both formats.
RECORDED_CASES = {
    case["form"]: case for case in json.loads((_RECORDED_DIRECTORY / "examples.json").read_text())
}
TEXT_FILES = {name: case["text"].encode() for name, case in RECORDED_CASES.items()}
BINARY_FILES = {name: base64.b64decode(case["binary"]) for name, case in RECORDED_CASES.items()}

# Checksums of the data sets of published models.
PUBLISHED_CASES = json.loads((_RECORDED_DIRECTORY / "published.json").read_text())
