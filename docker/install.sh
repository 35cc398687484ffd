#!/usr/bin/env bash
# install.sh SOURCE PREFIX [EXTRAS]: puts sparkml in PREFIX/venv, and links PREFIX/spark to its Spark.
set -euo pipefail
python3 -m venv "$2/venv"
"$2/venv/bin/pip" install --no-cache-dir --constraint "$1/constraints/current.txt" "$1${3:-}" psycopg2-binary
ln -sfn "$("$2/venv/bin/python" -c 'import pyspark; print(pyspark.__path__[0])')" "$2/spark"
