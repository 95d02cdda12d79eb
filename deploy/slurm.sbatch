#!/usr/bin/env bash
# sbatch deploy/slurm.sbatch examples/elastic_digits.py
#
# The coordinator runs on the first node. With COORDINATOR_STORE=etcd://HOST:PORT/PREFIX, the next
# two run standbys, and the job outlives that node. Workers take the job, count and ranks from Slurm.
#
# They find your token in your home. Slurm would carry one in a variable in clear text, so if the
# nodes do not share your home, set RINGFOLD_TOKEN_FILE to a file that they do share.
#SBATCH --job-name=ringfold
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --no-kill
#SBATCH --open-mode=append
set -euo pipefail

# One element of an array has the array's own id, which would name them all.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
store=${COORDINATOR_STORE:+${COORDINATOR_STORE%/}/$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}}

# The other nodes must be able to reach the address. A host's own name may resolve to loopback.
serve() {
  local address=${1:-$(hostname -I | cut -d ' ' -f 1)}
  [[ $address != *:* || $address == \[* ]] || address=[$address]
  exec ringfold coordinator --listen "$address:0" "${@:2}"
}

clean_up() {
  local processes
  mapfile -t processes < <(jobs -p)
  kill "${processes[@]}" 2>/dev/null || true
  wait
  rm -r "$folder"
  if [[ $store =~ ^etcd://([^/]*)(.*) ]] && command -v etcdctl >/dev/null; then
    ETCDCTL_ENDPOINTS=${BASH_REMATCH[1]} etcdctl del --prefix "${BASH_REMATCH[2]}/" >/dev/null || true
  fi
}

folder=$(mktemp -d)
trap clean_up EXIT
mkfifo "$folder/first" "$folder/standbys"
serve "${COORDINATOR_ADDRESS-}" --state-dir "$folder/state" ${store:+--store "$store"} >"$folder/first" &
read -r _ _ RINGFOLD_COORDINATOR <"$folder/first"
export RINGFOLD_COORDINATOR

# This script goes with its node, and Slurm would then keep the others until the time limit. So two
# of them watch it, and end the job: at once, or with a standby when the tasks have ended.
deputy() {
  local job=$1 log=$2 store=$3 first=${RINGFOLD_COORDINATOR//[][]/} misses=0 answer
  [[ -z $store ]] || serve "" --store "$store" 2>>"$log" &
  trap 'misses=0' URG
  while ((misses < 4)); do
    sleep 2
    answer=$(LC_ALL=C timeout 3 bash -c ': </dev/tcp/$0/$1 && echo open' "${first%:*}" "${first##*:}" 2>&1)
    if [[ $answer == open || $answer == *refused* ]]; then misses=0; else ((++misses)); fi
    # It may be this node that is cut off, so it also asks the script by way of Slurm's controller.
    if ((misses == 3)); then scancel --batch --signal=URG "$job" && sleep 3; fi
  done
  echo "ringfold: the job's first node does not answer $SLURMD_NODENAME" >>"$log"
  while [[ -n $store ]]; do
    sleep 5
    if answer=$(squeue --noheader --steps --jobs "$job" --format %j) && [[ $answer != *ringfold-tasks* ]]; then
      break
    fi
  done
  scancel "$job"
}
trap 'scancel --signal=URG "$job" || true' URG

log=$(readlink "/proc/$$/fd/1")
output=()
if ((SLURM_JOB_NUM_NODES > 1)); then
  mapfile -t nodes < <(scontrol show hostnames | grep -vxF "$SLURMD_NODENAME" | head -n 2)
  srun --no-kill --kill-on-bad-exit=0 --wait=0 --overlap --quiet --job-name=ringfold-deputies \
    --nodelist="$(IFS=, && echo "${nodes[*]}")" --nodes=${#nodes[@]} --ntasks=${#nodes[@]} \
    --ntasks-per-node=1 --input=none \
    bash -c "$(declare -f serve deputy); deputy \"\$@\"" deputy "$job" "$log" "$store" \
    >"$folder/standbys" 2>"$folder/errors" &
  exec 3<"$folder/standbys"
  for _ in ${store:+"${nodes[@]}"}; do
    read -r -t 120 -u 3 _ _ standby || { cat "$folder/errors" >&2 && exit 1; }
    RINGFOLD_COORDINATOR+=,$standby
  done
  # Output that passes through srun would block the tasks once srun is gone.
  [[ -z $store || ! -f $log ]] || output=(--open-mode=append "--output=${log//%/%%}.%N")
fi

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
env -u ETCDCTL_USER -u ETCDCTL_PASSWORD \
  srun --no-kill --kill-on-bad-exit=0 --wait=0 --overlap --job-name=ringfold-tasks "${output[@]}" \
  bash -c "$(declare -f task); task \"\$@\"" task "$@" &
step=$!

# The job ends with this script, so the script passes SIGTERM on and waits for the tasks to save.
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
