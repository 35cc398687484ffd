from pathlib import Path

from sparkml.slots.mailbox import Inbox, Outbox
from sparkml.storage import locate


def test_batches_arrive_once_and_in_order_even_if_listed_late():
    outbox, inbox = Outbox(locate("box"), "0-ab"), Inbox(locate("box"))
    for number in range(3):
        outbox.pending.append({"n": number})
        outbox.flush()
    hidden = Path("box/0-ab.000000001.json").rename("hidden")
    assert list(inbox.take()) == [("0-ab", [{"n": 0}])]
    hidden.rename("box/0-ab.000000001.json")
    assert [batch for _, batch in inbox.take()] == [[{"n": 1}], [{"n": 2}]]
    assert list(inbox.take()) == []
    inbox.clear()
    assert locate("box").names() == []
