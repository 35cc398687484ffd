"""PySpark's classes, for annotations. `import sparkml` must not load PySpark, so at run time these are stand-ins."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession
else:
    DataFrame = type("DataFrame", (), {"__module__": "pyspark.sql"})
    SparkSession = type("SparkSession", (), {"__module__": "pyspark.sql"})

__all__ = ["DataFrame", "SparkSession"]
