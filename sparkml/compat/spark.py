"""What sparkml needs of PySpark that it offers only under private names."""

from __future__ import annotations

from typing import Any


def jvm_process(spark: Any) -> Any:
    """The JVM of a classic session, as a `Popen`. `spark.stop()` leaves it running."""
    return spark.sparkContext._gateway.proc


def to_arrow(frame: Any) -> Any:
    """A DataFrame as an Arrow table. `toArrow` came with Spark 4."""
    if hasattr(type(frame), "toArrow"):
        return frame.toArrow()
    import pyarrow as pa
    from pyspark.sql.pandas.types import to_arrow_schema

    batches = frame._collect_as_arrow()
    return pa.Table.from_batches(batches) if batches else to_arrow_schema(frame.schema).empty_table()


class PlanWatch:
    """Tells when no DataFrame is left that comes from a `mapInArrow`.

    Python cannot tell: `frame.select(...)` keeps no reference to `frame`. In the JVM, though, every plan that comes
    from it holds the same function object.

    Args:
        frame: The direct result of `mapInArrow`, in a classic session.
    """

    def __init__(self, frame: Any) -> None:
        self._jvm = frame.sparkSession._jvm
        # Asking a plain WeakReference would hand the object to Python, and so keep it alive.
        self._functions = self._jvm.java.util.WeakHashMap()
        self._functions.put(frame._jdf.queryExecution().logical().functionExpr().func(), True)

    def collect_garbage(self) -> None:
        """Has the JVM drop the plans that nothing refers to."""
        self._jvm.java.lang.System.gc()

    def is_unused(self) -> bool:
        """Whether the last such DataFrame was gone when the JVM last collected garbage."""
        return self._functions.isEmpty()
