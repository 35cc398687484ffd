"""Brings a DataFrame of predictions, ours or another system's, into the one shape that the tally reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sparkml.errors import SparkMLError, UsageError, did_you_mean
from sparkml.evaluation.inputs import DefaultSplit
from sparkml.evaluation.options import EvaluateOptions
from sparkml.evaluation.problems import Classes, Numbers, Problem, Sequences
from sparkml.evaluation.slicing import column_named
from sparkml.evaluation.tally import BASELINE
from sparkml.logs import log
from sparkml.preprocess.labels import in_label_order
from sparkml.preprocess.options import split_name
from sparkml.spark.session import Session

_MOST_CLASSES = 10_000
_FRACTIONS = ("float", "double", "decimal")


def is_frame(given: Any) -> bool:
    return hasattr(given, "mapInArrow") or hasattr(given, "iloc")


@dataclass
class Predicted:
    frame: Any  # with `label`, `prediction` and perhaps `probabilities`, beside the other columns
    kind: str
    scored: list[str]  # the classes of the probabilities


def _chosen(types: dict[str, str], given: str | None, usual: tuple[str, ...], option: str, needed: bool) -> str | None:
    name = given or next((each for each in usual if each in types), usual[0])
    if name not in types and (given or needed):
        hint = did_you_mean(name, types, "Its columns are")
        raise UsageError(
            f"The predictions have no column {name!r}. {hint} Name the right one with {option}.", (option,)
        )
    return name if name in types else None


def of_model(frame: Any, card: dict[str, Any], has_probabilities: bool) -> Predicted:
    frame = frame if has_probabilities else frame.drop("probabilities")
    if card["label_kind"] == "number" and "label" in frame.columns:
        frame = frame.withColumn("label", column_named("label").cast("double"))
    return Predicted(frame, card["label_kind"], card["classes"])


def of_user(frame: Any, options: EvaluateOptions, session: Session, *, is_baseline: bool = False) -> Predicted:
    from pyspark.sql import functions as F

    if not hasattr(frame, "mapInArrow"):
        frame = _from_pandas(frame, session)
    types = dict(frame.dtypes)
    label = None if is_baseline else _chosen(types, options.label_column, ("label",), "label_column", True)
    chances = _chosen(types, options.probability_column, ("probabilities", "probability"), "probability_column", False)
    prediction = _chosen(types, options.prediction_column, ("prediction",), "prediction_column", not chances)
    prediction = None if prediction == chances else prediction
    described = frame.schema[chances].metadata if chances else {}
    typical = types[label or prediction] if label or prediction else "string"
    guess = (
        "multilabel"
        if typical.startswith("array")
        else "number"
        if typical.startswith(_FRACTIONS) and not chances
        else "class"
    )
    kind, classes = (
        options.label_kind or described.get("label_kind") or guess,
        options.classes or described.get("classes"),
    )
    columns, scored = {}, [str(each) for each in classes or ()]
    if chances and kind in ("class", "multilabel"):
        column = column_named(chances)
        if types[chances] == "vector":
            from pyspark.ml.functions import vector_to_array

            column = vector_to_array(column)
        elif types[chances] == "string":  # as in a CSV of predict's
            column = F.from_json(column, "array<double>")
        elif not types[chances].startswith("array"):  # that of the second of two classes
            column = F.when(column.isNotNull(), F.array(1 - column, column))
        column = column.cast("array<double>")
        if (first := frame.select(column.alias("_")).where("_ is not null").first()) is not None:
            columns["probabilities"] = column
            if not scored and "string" in typical:
                raise UsageError(
                    "Which class is each probability for? Pass their names, in order, as classes=.", ("classes",)
                )
            scored = scored or (["false", "true"] if typical == "boolean" else [str(at) for at in range(len(first[0]))])
    names = F.array(*map(F.lit, scored))
    are_indices = bool(classes) and not all(each.lstrip("-").isdigit() or each in ("true", "false") for each in scored)

    def as_name(value: Any, kind_of_value: str) -> Any:
        if kind_of_value in ("string", "boolean"):
            return value.cast("string")
        whole = F.when(
            ~F.isnan(value),
            F.when(value == value.cast("bigint"), value.cast("bigint").cast("string")).otherwise(value.cast("string")),
        )
        return F.coalesce(F.get(names, F.when(~F.isnan(value), value).cast("int")), whole) if are_indices else whole

    def namer(kind_of_value: str) -> Any:
        return lambda value: as_name(value, kind_of_value)

    for target, name in (("label", label), ("prediction", prediction)):
        if name and kind == "number":
            columns[target] = column_named(name).cast("double")
        elif name and kind == "class":
            columns[target] = as_name(column_named(name), types[name])
        elif name and types[name].startswith("array"):
            columns[target] = F.transform(column_named(name), namer(types[name][6:-1]))
        elif name and kind == "sequence" and types[name] == "string":
            columns[target] = F.filter(F.split(column_named(name), ""), lambda each: each != "")
        elif name:
            raise UsageError(f"For {kind} labels, {name!r} should be a list, but is {types[name]}.")
    if not prediction and "probabilities" in columns:
        scores = columns["probabilities"]
        best = F.get(names, (F.array_position(scores, F.array_max(scores)) - 1).cast("int"))
        columns["prediction"] = best if kind == "class" else F.filter(names, lambda _, at: F.get(scores, at) >= 0.5)
    if "prediction" not in columns:
        raise UsageError("The predictions have no column 'prediction'. Name it with prediction_column.")
    others = [
        name for name in types if name not in (label, prediction, chances, "label", "prediction", "probabilities")
    ]
    kept = [*(column.alias(name) for name, column in columns.items()), *map(column_named, others)]
    return Predicted(frame.select(kept), kind, scored)


def in_split(frame: Any, split: str | None) -> Any:
    """The predictions of a split that was named. By default all are taken, with a warning about any of train."""
    if split is None:
        return frame
    has_splits = dict(frame.dtypes).get("split") == "string"
    spellings = [row[0] for row in frame.select("split").dropna().distinct().collect()] if has_splits else []
    if isinstance(split, DefaultSplit):
        training = [each for each in spellings if split_name(each) == "train"]
        if training:
            count = frame.where(column_named("split").isin(training)).count()
            log.warning(f'{count:,} of the predictions are of the train split. Pass split="test" to leave them out.')
        return frame
    if not spellings:
        raise SparkMLError(f"The predictions have no column 'split', so no split {split!r}. Leave split out.")
    wanted = [each for each in spellings if split_name(each) == split_name(split)]
    if not wanted:
        raise SparkMLError(f"The predictions have no split {split!r}. {did_you_mean(split, spellings, 'They have')}")
    return frame.where(column_named("split").isin(wanted))


def _from_pandas(table: Any, session: Session) -> Any:
    """Through Arrow, which reads NaN as null and NumPy's arrays as lists."""
    import pyarrow as pa
    from pyspark.sql.pandas.types import from_arrow_schema

    from sparkml.evaluation.inference import for_spark

    try:
        arrow = pa.Table.from_pandas(table, preserve_index=False)
    except pa.ArrowException as error:
        raise UsageError(f"A column of the predictions mixes types: {error}") from None
    arrow = arrow.cast(pa.schema([(field.name, for_spark(field.type)) for field in arrow.schema]))
    if not session.spark.version.startswith("3."):
        return session.spark.createDataFrame(arrow)
    rows = zip(*(column.to_pylist() for column in arrow.columns), strict=True)
    return session.spark.createDataFrame(list(rows), from_arrow_schema(arrow.schema))


def paired(ours: Predicted, theirs: Predicted, key: str) -> Any:
    if theirs.kind != ours.kind:
        raise SparkMLError(f"The model's labels are of the kind {ours.kind}, and the baseline's {theirs.kind}.")
    if key not in ours.frame.columns or key not in theirs.frame.columns:
        raise UsageError("To pair them with a baseline's, both sets of predictions need a column 'id'.", ("baseline",))
    taken = [name for name in ("prediction", "probabilities") if name in theirs.frame.columns]
    other = theirs.frame.select(column_named(key), *(column_named(name).alias(BASELINE + name) for name in taken))
    if key == "id" and (twin := other.groupBy("id").count().where("count > 1").first()):
        raise SparkMLError(f"The baseline has {twin[1]} rows with the id {twin[0]!r}. Each needs an id of its own.")
    return ours.frame.join(other, key, "left")


def problems_of(
    frame: Any, sides: dict[str, Predicted], top_k: list[int], known: list[str] | None
) -> dict[str, Problem]:
    """`known` are all the classes that the labels can have, where that needs no look at them."""
    from pyspark.sql import functions as F

    if (kind := sides[""].kind) in ("number", "sequence"):
        return {prefix: Numbers() if kind == "number" else Sequences() for prefix in sides}
    if known is None:
        columns = [column_named(name) for name in ("label", *(prefix + "prediction" for prefix in sides))]
        names = F.array(*columns) if kind == "class" else F.concat(*(F.coalesce(each, F.array()) for each in columns))
        rows = frame.select(F.explode(names).alias("_")).distinct().limit(_MOST_CLASSES + 1).collect()
        if len(rows) > _MOST_CLASSES:
            raise SparkMLError(f'There are more than {_MOST_CLASSES:,} classes. For numbers, pass label_kind="number".')
        known = [row[0] for row in rows if row[0] is not None]
    others = {*known, *(name for side in sides.values() for name in side.scored)} - set(sides[""].scored)
    classes = [*sides[""].scored, *in_label_order(others)]
    return {prefix: Classes(classes, side.scored, top_k, kind == "multilabel") for prefix, side in sides.items()}
