#!/usr/bin/env bash
# Runs an overlap command under MPI, with one rank for each GPU. It needs the `mpi` extra:
#
#   RANKS=16 MPI_OPTIONS="-hosts a,b -ppn 8" launch/mpiexec.sh train my.yaml --out runs/a
#
# Those are MPICH's options. Open MPI's are "--host a:8,b:8 --bind-to none".
set -euo pipefail

read -ra options <<<"${MPI_OPTIONS:-}"
exec mpiexec -n "${RANKS:?set RANKS to the number of GPUs in the job}" "${options[@]}" \
  "$(command -v python3)" -m overlap "$@"
