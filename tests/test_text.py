import random

import pytest

from sparkml import SparkMLError
from sparkml.text import decode_text

WESTERN = ["café", "Größe", "niño", "æøå", "€5", "“x”", "œuf", "a", "cat", "Ñ", "°C", "µm", "½"]
OTHER = ["猫", "кошка", "🐱", "ελ", "ก"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_short_and_long_tables_are_read_exactly(encoding):
    rng, words = random.Random(0), WESTERN if encoding == "cp1252" else WESTERN + OTHER
    for _ in range(200):
        rows = [f"{number}.png,{rng.choice(words)}\n" for number in range(rng.choice([1, 2, 3, 10, 300]))]
        text = "image,label\n" + "".join(rows)
        assert decode_text(text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(encoding), "it") == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_at_the_end_of_a_long_file_decides(encoding):
    text = "1.png,cat\n" * 100_000 + "2.png,café\n"
    assert decode_text(text.encode(encoding) + b"\x1a", "it") == text


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"a,\x81\x8d\n", "a,b\n".encode("utf-32")])
def test_anything_else_is_refused(data):
    with pytest.raises(SparkMLError, match="Save it as UTF-8"):
        decode_text(data, "it")
