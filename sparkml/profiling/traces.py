"""Reads the trace of TensorFlow's profiler: the time of each op, and of each stage of an input pipeline."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Row = dict[str, Any]
_OP = re.compile(r"([\w./>-]+):(\w+)")
# How Keras gets to a step: through a loop, where it takes several at once, and a call.
_WAY_IN = re.compile(r"^(((while|body|cond|then|else)?(_\d+)?/)*(Stateful)?PartitionedCall(_\d+)?/)+")
_MOST_EVENTS = 60_000  # in the trace for Perfetto
# These only wait for other ops, or for input.
_WAITING = re.compile(
    r"Iterator\w+|(Stateful)?PartitionedCall|(Stateless)?(While|If|Case)|_Recv|_HostRecv|_Send|_HostSend|_Arg|_Retval"
)
_AHEAD = re.compile("Root|Prefetch|Parallel|MapAndBatch")  # a stage whose own time is its consumer's wait


@dataclass
class Event:
    """One span of time in a trace of TensorFlow's profiler."""

    name: str
    device: str
    thread: str
    start: float  # seconds
    seconds: float
    own: float  # without the events inside it
    stats: dict[str, Any]

    @property
    def op(self) -> tuple[str, str] | None:
        """Its name and its type."""
        found = _OP.fullmatch(str(self.stats.get("tf_op", self.name)))
        if found:
            return _WAY_IN.sub("", found[1]), found[2]
        if "hlo_op" in self.stats:
            return self.stats["hlo_op"], "XLA"
        return None


def read_events(folder: Path) -> list[Event]:
    """Every event of the trace that the profiler has written into a folder."""
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    space = xplane_pb2.XSpace.FromString(next(folder.rglob("*.xplane.pb")).read_bytes())
    return [event for plane in space.planes for line in plane.lines for event in _line_events(plane, line)]


def _line_events(plane: Any, line: Any) -> Iterator[Event]:
    def stats(given: Any) -> dict[str, Any]:
        found = {}
        for stat in given:
            kind = stat.WhichOneof("value")
            value = getattr(stat, kind) if kind else None
            found[plane.stat_metadata[stat.metadata_id].name] = (
                plane.stat_metadata[value].name if kind == "ref_value" else value
            )
        return found

    device = "GPU" if "GPU" in plane.name else "CPU"
    if device == "GPU" and not line.name.startswith("Stream"):  # the others repeat the streams' kernels
        return
    open_events: list[Event] = []
    for raw in sorted(line.events, key=lambda each: (each.offset_ps, -each.duration_ps)):
        known, seconds = plane.event_metadata[raw.metadata_id], raw.duration_ps / 1e12
        event = Event(
            known.name,
            device,
            f"{line.name} {line.id}",
            line.timestamp_ns % 10**14 / 1e9 + raw.offset_ps / 1e12,
            seconds,
            seconds,
            stats(raw.stats),
        )
        if event.op or event.name.startswith("Iterator::"):
            while open_events and open_events[-1].start + open_events[-1].seconds <= event.start + 1e-9:
                open_events.pop()
            if open_events:
                open_events[-1].own -= seconds
            open_events.append(event)
            yield event


def _working(events: list[Event]) -> list[tuple[str, str, Event]]:
    """An op that ran on a card also has an event on the host, which only launches it."""
    ops = [(*event.op, event) for event in events if event.op and not _WAITING.fullmatch(event.op[1])]
    on_card = {name for name, _, event in ops if event.device == "GPU"}
    return [(name, kind, event) for name, kind, event in ops if event.device == "GPU" or name not in on_card]


def _shares(events: list[Event]) -> list[float]:
    """Ops that run at once split that time between them, so that all of them add up to the time that has passed."""
    moments = np.array([[event.start, event.start + event.seconds] for event in events]).reshape(-1, 2)
    order = np.argsort(moments.ravel(), kind="stable")
    times, running = moments.ravel()[order], np.cumsum(np.where(order % 2, -1, 1))
    clock = np.zeros(len(order))
    clock[order[1:]] = np.cumsum(np.diff(times) / np.maximum(1, running[:-1]))
    return np.diff(clock.reshape(-1, 2)).ravel().tolist()


def op_rows(events: list[Event], steps: int) -> list[Row]:
    """Seconds are for one step."""
    seconds: dict[tuple[str, str, str], float] = defaultdict(float)
    working = _working(events)
    for (name, kind, event), share in zip(working, _shares([event for _, _, event in working]), strict=True):
        seconds[name, kind, event.device] += share / steps
    return [{"op": op, "type": kind, "device": device, "seconds": each} for (op, kind, device), each in seconds.items()]


def stage_rows(events: list[Event], steps: int) -> list[Row]:
    """A row for each stage of the input pipeline, with its time for each of `steps` steps."""
    stages: dict[str, Row] = {}
    for event in events:
        if event.name.startswith("Iterator::"):
            name = re.sub(r"\[\d+\]", "", event.name).removeprefix("Iterator::").removeprefix("Root::")
            row = stages.setdefault(name, {"stage": name, "seconds": 0.0, "parallelism": None, "buffer": None})
            row["seconds"] += 0 if _AHEAD.match(name.rpartition("::")[2]) else max(0, event.own) / steps
            for key, stat in (("parallelism", "parallelism"), ("buffer", "buffer_limit"), ("buffer", "buffer_size")):
                if str(event.stats.get(stat)).isdigit():
                    row[key] = int(event.stats[stat])
    by_type: dict[str, float] = defaultdict(float)
    for op in op_rows(events, steps):
        by_type[op["type"]] += op["seconds"]
    # A stage that has its function run on another thread merely waits for those ops, which are counted by themselves.
    pulling = {event.thread for event in events if event.name.startswith("Iterator::")}
    elsewhere = sum(op["seconds"] for op in op_rows([each for each in events if each.thread not in pulling], steps))
    for row in sorted(stages.values(), key=lambda row: -row["seconds"]):
        if re.search(r"::(Map|Filter|FlatMap|Generator)$", f"::{row['stage']}"):
            waited = min(row["seconds"], elsewhere)
            row["seconds"], elsewhere = row["seconds"] - waited, elsewhere - waited
    ops = [
        {"stage": f"op {kind}", "seconds": each, "parallelism": None, "buffer": None} for kind, each in by_type.items()
    ]
    return [*stages.values(), *ops]


def for_perfetto(parts: dict[str, list[Event]]) -> dict[str, Any]:
    """Chrome's trace format, with a process for each part."""
    found: list[Row] = []
    for number, (title, events) in enumerate(parts.items(), 1):
        threads = {name: at for at, name in enumerate(dict.fromkeys(event.thread for event in events), 1)}
        first = min((event.start for event in events), default=0)
        found.append({"ph": "M", "name": "process_name", "pid": number, "args": {"name": title}})
        found += [
            {"ph": "M", "name": "thread_name", "pid": number, "tid": at, "args": {"name": name}}
            for name, at in threads.items()
        ]
        for event in sorted(events, key=lambda each: each.start)[: _MOST_EVENTS // len(parts)]:
            times = {"ts": round((event.start - first) * 1e6, 3), "dur": round(event.seconds * 1e6, 3)}
            found.append({"ph": "X", "name": event.name, "pid": number, "tid": threads[event.thread], **times})
    return {"traceEvents": found}
