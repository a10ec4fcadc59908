#!/usr/bin/env bash
# The tests and the speed comparisons on a GPU. First: pip install ".[cuda,test,bench]"
set -euo pipefail
cd "$(dirname "$0")/.."
python -c "import jax; print(jax.devices('gpu')[0].device_kind)"
XLA_PYTHON_CLIENT_PREALLOCATE=false XLA_FLAGS=--xla_gpu_deterministic_ops=true python -m pytest
python -m benchmarks.speed
python -m benchmarks.speed --only PPO --seeds 1024
