#!/usr/bin/env bash
# Tells Spark this machine's GPUs. UUIDs mean the same card inside a container and outside it, which indices do not.
set -euo pipefail
cards=$(nvidia-smi --query-gpu=uuid --format=csv,noheader | sed 's/.*/"&"/' | paste -sd, -)
echo "{\"name\": \"gpu\", \"addresses\": [$cards]}"
