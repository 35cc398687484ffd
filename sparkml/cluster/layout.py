"""How many slots a search gets, and the cores, memory and GPUs of each."""

from __future__ import annotations

from dataclasses import dataclass

from sparkml import resources
from sparkml.cluster import gpus as cards
from sparkml.cluster.session import Session
from sparkml.errors import SparkMLError
from sparkml.messages import log, plural

_MEMORY_FOR_TENSORFLOW = 2**30  # the least on which a slot gets by


@dataclass(frozen=True)
class Layout:
    slots: int  # to start with
    grows: bool  # whether to ask for more once these have all come up
    cores: int
    gpus: float
    memory_share: float  # of the memory of the slot's machine, or 0 to go by its share of the cores
    dealt: list[list[str]] | None = None  # each slot's cards, where sparkml hands them out and not Spark
    request: float | None = None  # the GPUs to ask Spark for, where that differs from the session's setting

    def describe(self) -> str:
        count = (
            "As many trials at once as the cluster has room for"
            if self.grows
            else f"{plural(self.slots, 'trial')} at once"
        )
        device = f" and {self.gpus:g} GPU{'s' * (self.gpus > 1)}" if self.gpus else ""
        return f"{count}, each on {plural(self.cores, 'core')}{device}."


def require_workstation_gpus(gpus: float | None) -> list[str]:
    """The cards that local mode would use. It needs no session, so a refusal comes before Spark starts."""
    addresses = [] if gpus == 0 else cards.workstation_addresses()
    if gpus and len(addresses) < gpus:
        found = f"only {plural(len(addresses), 'GPU')}" if addresses else "no GPU"
        raise SparkMLError(
            f"gpus={gpus:g} was asked for, but this machine has {found} that sparkml can see. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or leave gpus out to run on what there is."
        )
    return addresses


def plan_layout(session: Session, parallel: int | None, gpus: float | None, trials: int) -> Layout:
    layout = (_local if session.is_local else _cluster)(session, parallel, gpus, max(trials, 1))
    if gpus is None and not layout.gpus:
        log.info("No GPU was found, so trials run on CPUs.")
    return layout


def _local(session: Session, parallel: int | None, gpus: float | None, trials: int) -> Layout:
    if session.setting("spark.task.resource.gpu.amount"):
        raise SparkMLError(
            "spark.task.resource.gpu.amount is set, and in local mode Spark then never starts a task. "
            "Remove it: sparkml hands out this machine's GPUs itself."
        )
    addresses = require_workstation_gpus(gpus)
    gpus = (1 if addresses else 0) if gpus is None else gpus
    dealt = cards.deal(addresses, gpus) if gpus else None
    tasks = session.tasks_at_once()
    room = min(tasks, len(dealt)) if dealt else tasks
    if parallel and parallel > room:
        way_out = "Lower gpus to pack more on a card." if room < tasks else f"The master is {session.master}."
        log.warning(f"parallel={parallel} was asked for, but there is room for {room} at once. {way_out}")
    slots = min(room, trials, parallel or max(1, resources.memory() // _MEMORY_FOR_TENSORFLOW - 1))
    cores = max(session.task_cores, min(tasks * session.task_cores, resources.cores()) // slots)
    return Layout(slots, False, cores, gpus, 1 / slots, dealt or [[]] * slots)


def _cluster(session: Session, parallel: int | None, gpus: float | None, trials: int) -> Layout:
    per_executor = float(session.setting("spark.executor.resource.gpu.amount") or 0)
    per_task = float(session.setting("spark.task.resource.gpu.amount") or 0)
    if gpus and gpus > per_executor:
        raise SparkMLError(
            f"gpus={gpus:g} was asked for, but this cluster's executors have {int(per_executor) or 'no'} GPUs. Set "
            "spark.executor.resource.gpu.amount and spark.executor.resource.gpu.discoveryScript, or leave gpus out."
        )
    if gpus is None:
        gpus = per_task or min(1, per_executor)
    request = gpus if gpus and gpus != per_task else None
    slots = min(trials, parallel or session.tasks_at_once())
    return Layout(slots, parallel is None, session.task_cores, gpus, 0, request=request)
