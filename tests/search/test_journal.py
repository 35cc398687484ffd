import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkml import SparkMLError
from sparkml.search.journal import Journal, JournalReader
from sparkml.storage import locate


def write(batches):
    journal = Journal(locate("."), 0)
    for batch in batches:
        for text in batch:
            journal.add("note", text=text)
        journal.flush()
    return sorted(Path("journal").iterdir())


def texts():
    return [record["text"] for record in JournalReader(locate(".")).read()]


@settings(max_examples=25)
@given(st.lists(st.one_of(st.text(), st.sampled_from([1, 2, 3])), max_size=40))
def test_a_follower_sees_every_record_once_across_merges(steps):
    with tempfile.TemporaryDirectory() as folder:
        journal, reader = Journal(locate(folder), 0), JournalReader(locate(folder))
        written, seen = [], []
        for step in [*steps, 1, 3]:
            if isinstance(step, str):
                written.append(journal.add("note", text=step))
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
        journal.add("note", text="z")
        journal.flush()
        assert texts() == [*kept, "z"]
        Path("journal/0000000003.jsonl").unlink(missing_ok=True)


def test_damage_in_the_middle_is_refused():
    write(["a", "b", "c"])[1].write_bytes(b"rubbish")
    with pytest.raises(SparkMLError, match="record 1 is missing or unreadable"):
        texts()


def test_files_do_not_pile_up():
    assert len(write("a" * 250)) == 52
    assert texts() == ["a"] * 250
