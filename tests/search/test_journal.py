import random
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkml import SparkMLError, open_search
from sparkml.search.journal import FORMAT_VERSION, Journal, JournalReader, note_length
from sparkml.search.records import AttemptLost, SearchCreated
from sparkml.storage import locate
from tests.helpers import PROJECT


def write(batches):
    journal = Journal(locate("."), 0)
    for batch in batches:
        for text in batch:
            journal.add(AttemptLost(0, text))
        journal.flush()
    return sorted(Path("journal").iterdir())


def texts():
    return [getattr(record, "reason", "") for record in JournalReader(locate(".")).read()]


@settings(max_examples=25)
@given(st.lists(st.one_of(st.text(), st.sampled_from([1, 2, 3])), max_size=40))
def test_a_follower_sees_every_record_once_across_merges(steps):
    with tempfile.TemporaryDirectory() as folder:
        journal, reader = Journal(locate(folder), 0), JournalReader(locate(folder))
        written, seen = [], []
        for step in [*steps, 1, 3]:
            if isinstance(step, str):
                written.append(journal.add(AttemptLost(0, step)))
            elif step == 3:
                seen += reader.read()
            else:
                journal.flush() if step == 1 else journal.merge()
        assert seen == written == JournalReader(locate(folder)).read()


def test_a_last_write_torn_anywhere_loses_only_itself():
    last = write(["ab", "cd"])[-1]
    whole = last.read_bytes()
    for length in range(len(whole) - 1):
        last.write_bytes(whole[:length] + b"\0" * (length % 2))
        kept = texts()
        assert kept in (list("ab"), list("abc"))
        journal = Journal(locate("."), len(kept))
        journal.add(AttemptLost(0, "z"))
        journal.flush()
        assert texts() == [*kept, "z"]
        Path("journal/0000000003.jsonl").unlink(missing_ok=True)
        note_length(locate("."), 2)


def test_damage_in_the_middle_is_refused():
    write(["a", "b", "c"])[1].write_bytes(b"rubbish")
    with pytest.raises(SparkMLError, match=r"lacks record 1: .*0000000001.jsonl is damaged.*resume=.salvage"):
        texts()


def write_closed(batches):
    """As a call leaves it that has ended: each batch is one file, and the length is noted."""
    journal = Journal(locate("."), 0)
    journal.add(SearchCreated(FORMAT_VERSION, "id"))
    for batch in batches:
        for text in batch:
            journal.add(AttemptLost(0, text))
        journal.flush()
        journal.merge()
    return sorted(Path("journal").iterdir())


def test_any_changed_byte_is_named_unless_it_only_tears_the_last_record():
    files, rng = write_closed(["ab", "cd"]), random.Random(0)
    for file in files:
        whole = file.read_bytes()
        for at, byte in enumerate(whole):
            for other in {0, 10, byte ^ 1, rng.randrange(256)} - {byte}:
                file.write_bytes(whole[:at] + bytes([other]) + whole[at + 1 :])
                try:
                    found = texts()
                except SparkMLError as error:
                    assert file.name in str(error)
                else:  # only a line's ending was hit
                    assert at == len(whole) - 1
                    assert found == ["", *"abcd"] or (file == files[-1] and found == ["", *"abc"])
        file.write_bytes(whole)


@pytest.mark.parametrize("index", [0, 1, 2])
def test_a_missing_file_is_named_even_at_the_end(index):
    file = write_closed(["ab", "cd", "ef"])[index]
    file.unlink()
    with pytest.raises(SparkMLError, match=f"{file.name} is missing"):
        texts()


def test_a_journal_whose_driver_was_killed_shows_that_it_has_lost_its_end():
    for file in write("abcd")[2:]:
        file.unlink()
    with pytest.raises(SparkMLError, match=r"0000000002.jsonl is missing"):
        texts()


def test_a_file_that_has_lost_whole_lines_at_its_end_is_named():
    [file] = write_closed(["abcd"])
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:2]))
    with pytest.raises(SparkMLError, match=f"lacks record 2: .*{file.name}"):
        texts()


def test_line_endings_from_windows_do_no_harm():
    [file] = write_closed(["ab"])
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert texts() == ["", "a", "b"]


@pytest.mark.parametrize(
    ("old", "new"), [(b'"type": "started"', b'"type": "startet"'), (b'"metrics"', b'"metricz"'), (b'"n": 9', b"\0n: 9")]
)
def test_damage_to_version_1_is_named_where_it_can_be_seen(old, new):
    [file] = shutil.copytree(PROJECT / "tests/golden/search-1", Path("run")).glob("journal/*")
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    with pytest.raises(SparkMLError, match=f"{file.name} is damaged"):
        open_search("run")


def test_files_do_not_pile_up():
    assert len(write("a" * 250)) == 52
    assert texts() == ["a"] * 250
