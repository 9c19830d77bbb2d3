#!/usr/bin/env bash
# Runs an overlap command on every GPU of several nodes. Start it once on each node:
#
#   NODES=2 HEAD=node0 launch/torchrun.sh train configs/deepseek_v3.yaml --out runs/v3
#
# HEAD is a node that all can reach. PORT and RANKS_PER_NODE (default: one for each GPU) are optional.
set -euo pipefail

exec torchrun \
  --nnodes "${NODES:-1}" \
  --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
  --rdzv-backend c10d \
  --rdzv-endpoint "${HEAD:-localhost}:${PORT:-29400}" \
  -m -- overlap "$@"
