import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sparkml import SparkMLError
from sparkml.slots import lease
from sparkml.slots.lease import Lease, LeaseWatch
from sparkml.storage import locate
from tests.helpers import run, wait_until


@pytest.fixture
def brisk(monkeypatch):
    for name, seconds in (("BEAT", 0.05), ("LAPSE", 0.5), ("TAKEOVER", 2)):
        monkeypatch.setattr(lease, f"{name}_SECONDS", seconds)


def test_of_many_who_claim_at_once_exactly_one_wins():
    def claim(_):
        try:
            return Lease(locate("run")).__enter__()
        except SparkMLError:
            return None

    with ThreadPoolExecutor(8) as pool:
        winners = list(filter(None, pool.map(claim, range(8))))
    for winner in winners:
        winner.__exit__()
    assert len(winners) == 1


def test_a_dead_drivers_lease_is_taken_at_once():
    claim = (
        "from sparkml.slots.lease import Lease; from sparkml.storage import locate; Lease(locate('run')).__enter__()"
    )
    run(sys.executable, "-c", claim)
    assert not lease.is_live(locate("run"))
    with Lease(locate("run")) as mine:
        assert mine.took_over and lease.is_live(locate("run"))


def test_another_machines_lease_is_refused_while_it_beats_and_lapses_afterwards(brisk):
    theirs = Lease(locate("run"))
    theirs._claim["machine"] = "elsewhere"
    with theirs:
        watch = LeaseWatch(theirs.path)
        with pytest.raises(SparkMLError, match="is in use"), Lease(locate("run")):
            pass
        assert watch.holds()
        theirs._released.set()
        wait_until(lambda: not watch.holds())
        with Lease(locate("run")) as mine:
            assert mine.took_over
            time.sleep(lease.LAPSE_SECONDS)
            with pytest.raises(SparkMLError, match="took over"):
                theirs.check()
