#!/usr/bin/env bash
# Runs an overlap command on every GPU of several nodes. Start it once on each node:
#
#   NODES=2 HEAD=node0 launch/torchrun.sh doctor
#   NODES=2 HEAD=node0 RESTARTS=3 launch/torchrun.sh train my.yaml train.save_every=100 --out runs/a
#
# HEAD is a node that all can reach. Optional: PORT; RANKS_PER_NODE (one for each GPU); RESTARTS (0);
# JOB, which tells jobs on one HEAD and PORT apart. torchrun reads its other options from PET_*.
set -euo pipefail

if [[ ${NODES:-1} != 1 && -z ${HEAD:-} ]]; then
  echo "error: with NODES=$NODES, set HEAD to a node that all can reach" >&2
  exit 2
fi
exec torchrun \
  --nnodes "${NODES:-1}" \
  --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
  --max-restarts "${RESTARTS:-0}" \
  --rdzv-backend c10d \
  --rdzv-endpoint "${HEAD:-localhost}:${PORT:-29400}" \
  --rdzv-id "${JOB:-none}" \
  -m -- overlap "$@"
