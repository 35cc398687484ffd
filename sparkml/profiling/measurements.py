"""A profile's measurements, and what they mean. This stands behind `Profile`."""

from __future__ import annotations

import re
from typing import Any, Literal

import pandas as pd

from sparkml import pages
from sparkml.profiling.advice import WORTH_CHANGING

_INPUT_BOUND = 0.3  # the share of a step spent waiting, from which input is the thing to mend
_NOISY = 1.25
_OP_COLUMNS = ["op", "type", "device", "seconds", "share", "bytes", "layer", "direction"]


def _place(op: str) -> tuple[str, str]:
    """An op's layer, and whether it runs forward, backward, or to update the weights."""
    parts = [
        part
        for part in op.split("/")
        if not re.fullmatch(r"(Stateful)?PartitionedCall(_\d+)?|while|body|cond|_\d+|then", part)
    ]
    is_backward = bool(parts) and parts[0].startswith("gradient")
    if is_backward:
        parts = parts[1:]
    if len(parts) > 2 and re.fullmatch(r"(functional|sequential|model)(_\d+)*", parts[0]):
        parts = parts[1:]
    layer = parts[0] if len(parts) > 1 else "(other)"
    is_update = re.match(
        r"adam|sgd|rmsprop|momentum|gradientdescent|adagrad|adadelta|nadam|lion|lamb|ftrl", layer, re.I
    )
    if is_update:
        return layer, "update"
    return layer, "backward" if is_backward else "forward"


def _shared(table: pd.DataFrame) -> pd.DataFrame:
    table = table.assign(share=table["seconds"] / (table["seconds"].sum() or 1))
    return table.sort_values("seconds", ascending=False, ignore_index=True)


def _ops(rows: list[dict[str, Any]]) -> pd.DataFrame:
    placed = [row | dict(zip(("layer", "direction"), _place(row["op"]), strict=True)) for row in rows]
    return _shared(pd.DataFrame(placed, columns=_OP_COLUMNS).astype({"seconds": float, "bytes": float}))


def _ms(seconds: float) -> str:
    return f"{pages.figure(seconds * 1000)} ms"


def _size(count: float) -> str:
    return f"{count / 2**20:,.0f} MiB"


class Measurements:
    """What was measured, and what it means. Its attributes are as in `Profile`.

    Args:
        stored: The content of `profile.json`.
    """

    def __init__(self, stored: dict[str, Any]) -> None:
        self.stored = stored
        self.summary: dict[str, float] = {
            name: value for name, value in stored.items() if isinstance(value, int | float)
        }
        step, model = stored["step_seconds"], stored["model_seconds"]
        # Two timings of a step differ by noise too, so no more waiting is claimed than the input alone takes.
        waited = min(max(0, step - model), stored.get("input_seconds", 0))
        self.summary |= {"input_wait_share": waited / step, "speed_up_with_perfect_input": step / (step - waited)}
        self.summary["examples_per_second"] = stored["batch_size"] / step
        self.verdict: Literal["input", "compute"] = (
            "input" if self.summary["input_wait_share"] >= _INPUT_BOUND else "compute"
        )
        self.ops, self.evaluation_ops = _ops(stored["ops"]), _ops(stored.get("evaluation_ops", []))
        self.summary["ops_seconds"] = float(self.ops["seconds"].sum())
        self.layers, self.types = (self._rolled_up(keys) for keys in (["layer", "direction"], ["type", "device"]))
        stages = pd.DataFrame(stored.get("input", []), columns=["stage", "seconds", "share", "parallelism", "buffer"])
        self.input = _shared(stages.astype({"seconds": float, "parallelism": float, "buffer": float}))
        self.advice = pd.DataFrame(stored["advice"], columns=["setting", "examples_per_second", "gain", "note"])
        self.findings = self._findings()
        self.passed = True

    def _rolled_up(self, keys: list[str]) -> pd.DataFrame:
        return _shared(self.ops.groupby(keys, as_index=False)[["seconds", "share", "bytes"]].sum(min_count=1))

    @property
    def noise(self) -> float:
        """The ratio of timings that should agree. The model alone cannot really be slower than with its input."""
        return max(self.summary.get("noise", 1), self.summary["model_seconds"] / self.summary["step_seconds"])

    def _findings(self) -> list[str]:
        summary, ops, lines = self.summary, self.ops, []
        if self.noise > _NOISY:
            lines.append(
                f"Timings of the same work differed by {self.noise:.1f} times, so these figures are unreliable. "
                "Profile it again on a quiet machine."
            )
        if "input_seconds" in summary:
            waiting = (
                f"waits for input for {summary['input_wait_share']:.0%} of that, so perfect input would make it "
                f"{summary['speed_up_with_perfect_input']:.2f} times as fast"
                if summary["input_wait_share"] >= 0.01
                else "does not wait for input"
            )
            lines.append(
                f"It is bound by {self.verdict}. A step takes {_ms(summary['step_seconds'])}, and {waiting}. Alone, "
                f"the model takes {_ms(summary['model_seconds'])} and the input {_ms(summary['input_seconds'])}."
            )
        if self.verdict == "input" and len(self.input):
            first = self.input.iloc[0]
            hint = " That is a Python function, which holds the GIL." if "PyFunc" in first["stage"] else ""
            lines.append(f"The input's largest cost is {first['stage']}, with {first['share']:.0%} of its work.{hint}")
        if len(ops):
            first, layer = ops.iloc[0], self.layers.groupby("layer")["share"].sum().sort_values()
            lines.append(
                f"The heaviest layer is {layer.index[-1]}, with {layer.iloc[-1]:.0%} of the ops' time. The heaviest op "
                f"is {first['op']} ({first['type']}), with {first['share']:.0%}."
            )
        if ops["bytes"].max() >= 2**26:
            largest = (
                ops[ops["bytes"] == ops["bytes"].max()]
                .sort_values("direction", key=lambda each: each != "forward")
                .iloc[0]
            )
            lines.append(
                f"The largest tensor is made by {largest['op']}: {_size(largest['bytes'])}, going by its shape."
            )
        strays = ops[(ops["device"] == "CPU") & (ops["share"] > 0.02)]
        if len(strays) and (ops["device"] == "GPU").any():
            lines.append(f"These ops run on the CPU while the rest is on a GPU: {', '.join(strays['op'][:5])}.")
        if len(self.evaluation_ops) and summary["evaluation_seconds"] > summary["model_seconds"]:
            first = self.evaluation_ops.iloc[0]
            lines.append(
                f"A step of evaluation takes {_ms(summary['evaluation_seconds'])}, more than one of training, and "
                f'{first["share"]:.0%} of that is {first["op"]} ({first["type"]}). Consider validation="sidecar".'
            )
        least = max(WORTH_CHANGING, self.noise**2)
        for row in self.advice[self.advice["gain"] >= least].itertuples():
            lines.append(f"{row.setting} was {row.gain:.2f} times as fast. {row.note or ''}".strip())
        if len(self.advice) > 1:
            lines.append(f"A setting is advised only from {least:.2f} times as fast, since less may be noise.")
        return lines

    @property
    def facts(self) -> dict[str, str]:
        """The few figures that head the report, as text."""
        summary = self.summary
        facts = {"bound by": self.verdict, "examples a second": f"{summary['examples_per_second']:,.0f}"}
        facts |= {
            "a step": _ms(summary["step_seconds"]),
            "tracing and compiling": f"{summary['first_step_seconds']:.1f} s",
        }
        named = {"peak memory": "peak_bytes", "peak GPU memory": "peak_gpu_bytes"}
        return facts | {title: _size(summary[name]) for title, name in named.items() if name in summary}

    def slowdown(self, baseline: Measurements) -> float:
        """How much longer an example takes than in the baseline: 0.1 is 10%."""
        return baseline.summary["examples_per_second"] / self.summary["examples_per_second"] - 1

    def report(self) -> bytes:
        """`profile.html`."""
        return pages.render("profile.html", title=f"Profile of {self.stored['name']}", profile=self, facts=self.facts)

    def compare(self, baseline: Measurements | None, max_slowdown: float) -> None:
        """Sets `passed`, and says so in the findings."""
        if baseline is not None:
            self.summary["slowdown"] = slowdown = self.slowdown(baseline)
            self.passed = slowdown <= max_slowdown
            pace = f"{slowdown:.0%} slower than" if slowdown > 0 else f"{1 / (1 + slowdown):.2f} times as fast as"
            doubt = ", whose own timings were unreliable" if baseline.noise > _NOISY else ""
            line = f"It is {pace} the baseline{doubt}."
            if not self.passed:
                ours, theirs = (
                    each.ops.groupby("op")["seconds"].sum() / each.summary["batch_size"] for each in (self, baseline)
                )
                grown = ours.sub(theirs, fill_value=0)
                line += f" The limit is {max_slowdown:.0%}." + (
                    f" The op that grew most is {grown.idxmax()}." if len(grown) else ""
                )
            self.findings.insert(0, line)
