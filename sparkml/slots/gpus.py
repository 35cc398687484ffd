"""Finds GPUs, and decides which of them each slot's trials may see."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

# How many MiB of each visible card a trial may take. Unset where it has whole cards.
LIMIT_VARIABLE = "SPARKML_GPU_MEMORY_MB"


@dataclass(frozen=True)
class Card:
    """One GPU of this machine."""

    address: str  # as CUDA_VISIBLE_DEVICES takes it
    uuid: str
    megabytes: int


@cache
def all_cards() -> list[Card]:
    """This machine's cards, by NVML, which unlike CUDA is safe to use before a fork."""
    import pynvml

    cards = []
    with suppress(pynvml.NVMLError), _nvml_running():
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            megabytes = 0
            with suppress(pynvml.NVMLError):  # cards that share the host's memory do not say
                megabytes = pynvml.nvmlDeviceGetMemoryInfo(handle).total >> 20
            cards.append(Card(str(index), str(pynvml.nvmlDeviceGetUUID(handle)), megabytes))
    return cards


@contextmanager
def _nvml_running() -> Iterator[None]:
    import pynvml

    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def readings(addresses: list[str]) -> list[tuple[float, float]]:
    """How busy each card is, in percent, and how many MiB of it are in use. Trials that share a card both count."""
    import pynvml

    found = []
    with suppress(pynvml.NVMLError), _nvml_running():
        for card in filter(None, (_find(address, all_cards()) for address in addresses)):
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(card.address))
            busy, memory = pynvml.nvmlDeviceGetUtilizationRates(handle), pynvml.nvmlDeviceGetMemoryInfo(handle)
            found.append((busy.gpu, memory.used / 2**20))
    return found


def _find(address: str, cards: list[Card]) -> Card | None:
    named = (card for card in cards if card.address == address or (len(address) > 4 and card.uuid.startswith(address)))
    return next(named, None)


def _allowed() -> list[str] | None:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if listed is None else [address.strip() for address in listed.split(",") if address.strip()]


def workstation_addresses() -> list[str]:
    """The cards that this process may hand out. Like CUDA, it reads CUDA_VISIBLE_DEVICES up to the first bad entry."""
    cards, allowed = all_cards(), _allowed()
    if allowed is None:
        return [card.address for card in cards]
    addresses = []
    for address in allowed:
        if not (_find(address, cards) or (cards and address.startswith("MIG-"))):
            break
        addresses.append(address)
    return addresses


def deal(addresses: list[str], gpus: float) -> list[list[str]]:
    """The cards of each slot. Fractions go round the cards, so that they are spread out before they are packed."""
    if gpus < 1:
        return [[address] for _ in range(int(1 / gpus + 1e-9)) for address in addresses]
    count = int(gpus)
    return [addresses[start : start + count] for start in range(0, len(addresses) - count + 1, count)]


def assigned_by_spark() -> list[str]:
    """In a task. Spark names the task's GPUs, but does nothing to keep it off the others."""
    from pyspark import TaskContext

    resource = TaskContext.get().resources().get("gpu")
    addresses, allowed = list(resource.addresses) if resource else [], _allowed() or []
    if all(each.isdigit() and int(each) < len(allowed) for each in addresses) and not set(addresses) <= set(allowed):
        return [allowed[int(address)] for address in addresses]  # they count the executor's visible cards
    return addresses


def environment(addresses: list[str], gpus: float) -> dict[str, str]:
    """The variables that give a process these cards and no others. `gpus` below 1 also limits its memory."""
    variables = {
        "CUDA_VISIBLE_DEVICES": ",".join(addresses),
        "CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),  # the order of NVML and nvidia-smi
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    card = _find(addresses[0], all_cards()) if addresses and gpus < 1 else None
    if card and card.megabytes:
        # Each process's CUDA context lies outside the limit, so it is taken off the share.
        share = int(card.megabytes * gpus)
        limit = share - min(512, share // 4)
        variables[LIMIT_VARIABLE] = str(limit)
        variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{limit / card.megabytes:.3f}"
    return variables
