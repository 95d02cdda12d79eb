#!/usr/bin/env bash
# sbatch deploy/slurm.sbatch examples/elastic_digits.py
#
# The coordinator runs on the first node. Workers take the job, their count and ranks from Slurm.
# They find your token in your home. Slurm would carry one in a variable in clear text, so if the
# nodes do not share your home, set RINGFOLD_TOKEN_FILE to a file that they do share.
#SBATCH --job-name=ringfold
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --no-kill
#SBATCH --open-mode=append
set -euo pipefail

# The other nodes must be able to reach this address. A host's own name may resolve to loopback.
address=${COORDINATOR_ADDRESS:-$(hostname -I | cut -d ' ' -f 1)}
[[ $address != *:* || $address == \[* ]] || address=[$address]

folder=$(mktemp -d)
mkfifo "$folder/output"
ringfold coordinator --listen "$address:0" --state-dir "$folder/state" >"$folder/output" &
coordinator=$!
trap 'kill "$coordinator" 2>/dev/null && wait "$coordinator" || true; rm -r "$folder"' EXIT
read -r _ _ RINGFOLD_COORDINATOR <"$folder/output"
export RINGFOLD_COORDINATOR

# Frameworks take GPU 0, or all that they see. So unless Slurm has bound them already, a node's
# tasks each see an equal part of its GPUs, or take them in turn if there are too few.
task() {
  local gpus tasks each
  IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES-}"
  IFS=, read -ra tasks <<<"$SLURM_GTIDS"
  if ((${#gpus[@]} > 1)) && [[ -z ${SLURM_GPUS_PER_TASK-}${SLURM_GPU_BIND-} ]]; then
    each=$((${#gpus[@]} > ${#tasks[@]} ? ${#gpus[@]} / ${#tasks[@]} : 1))
    CUDA_VISIBLE_DEVICES=$(IFS=, && echo "${gpus[*]:SLURM_LOCALID * each % ${#gpus[@]}:each}")
  fi
  exec python "$@"
}

# From Slurm 22.05 to 23.11, srun does not inherit --cpus-per-task.
[[ -z ${SLURM_CPUS_PER_TASK-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# These flags leave an elastic job's survivors alone when a task or a node is lost.
srun --no-kill --kill-on-bad-exit=0 --wait=0 bash -c "$(declare -f task); task \"\$@\"" task "$@" &
step=$!

# The job ends with this script, so the script passes SIGTERM on and waits for the tasks to save.
# One element of an array has the array's own id, which would name them all.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
was_signalled=false
trap 'was_signalled=true; scancel --signal=TERM "$job" 2>/dev/null || true' TERM
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done # A signal interrupts a wait.
trap - TERM
wait "$step" && exit 0
status=$?

# srun returns only the highest status, and a killed task's 137 would hide another's error. Its
# messages in the job's error file say how each task ended.
no_task_failed_by_itself() {
  local endings lost='Killed|Terminated|Out Of Memory|Exited with exit code 143'
  [ -f /dev/stderr ] && endings=$(grep -aoP 'srun: error: \S+ tasks? \S+ \K.*' /dev/stderr) &&
    ! grep -qvxE "$lost" <<<"$endings"
}

survivors_finished() {
  ringfold history --json 2>/dev/null | python -c '
import json, sys
runs = json.loads(sys.stdin.read() or "{}").get("runs")
sys.exit(not (runs and runs[-1]["outcome"] == "finished" and len(runs[-1]["changes"]) > 1))'
}

if no_task_failed_by_itself && survivors_finished; then
  exit 0
fi

# A job that exits during its GraceTime counts as failed, and Slurm would not requeue it.
if ! $was_signalled && [[ $(scontrol show job "$job") == *PreemptTime=[0-9]* ]]; then
  sleep infinity
fi
exit "$status"
