#!/usr/bin/env bash
# sbatch deploy/slurm.sbatch examples/elastic_digits.py
#
# The coordinator runs on the first node. Workers take the job, their count and ranks from Slurm.
#SBATCH --job-name=ringfold
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --no-kill
set -euo pipefail

# An address that the other nodes can reach. A host's own name may resolve to loopback.
address=${COORDINATOR_ADDRESS:-$(hostname -I | cut -d ' ' -f 1)}
RINGFOLD_TOKEN=$(python -c 'import secrets; print(secrets.token_urlsafe())')
export RINGFOLD_TOKEN

state=$(mktemp -d)
coproc { exec ringfold coordinator --listen "$address:0" --state-dir "$state"; }
trap 'kill "$COPROC_PID"; wait; rm -r "$state"' EXIT
read -r _ _ RINGFOLD_COORDINATOR <&"${COPROC[0]}"
export RINGFOLD_COORDINATOR

# These flags leave an elastic job's survivors alone when a task or a node is lost.
srun --no-kill --kill-on-bad-exit=0 --wait=0 python "$@"
