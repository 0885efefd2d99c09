#!/bin/bash
# Starts Ray on the job's nodes, and trains there, or resumes if the run exists. See docs/clusters.md#slurm.
# Usage: sbatch [FLAG...] slurm.sh RUN RECIPE [KEY=VALUE...]
#SBATCH --nodes=4 --gpus-per-node=8 --ntasks-per-node=1 --exclusive
#SBATCH --signal=B:TERM@300 --requeue --open-mode=append
set -euo pipefail
run=${1:?"Name the run's folder, on storage that the nodes share."}
recipe=${2:?"Name a recipe."}
shift 2

# On some hosts the name resolves to loopback, which the other nodes can't reach.
head=$(printf '%s\n' $(hostname -i) $(hostname -I) | grep -v -e '^127\.' -e : | sed -n 1p)
RAY_AUTH_TOKEN=$(openssl rand -hex 32)
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_REPORT_URL=disabled://
# Without this file, a Ray head probes cloud metadata addresses, even with its usage statistics off.
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' > ~/ray_bootstrap_config.yaml
ray start --head --node-ip-address="$head" --port=6379 --include-dashboard=false --disable-usage-stats
others=$((SLURM_JOB_NUM_NODES - 1))
if ((others)); then
    srun --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" ray start --address="$head:6379" --block &
fi

if [ -e "$run/episodes.db" ]; then
    if (($#)); then
        echo "$run exists, and resumes with its stored settings. These are not applied again: ${*%%=*}" >&2
    fi
    freewheel resume "$run" cluster.address="$head:6379" &
else
    # The other nodes may not have joined yet, so the run is told how many GPUs to wait for.
    gpus=$((SLURM_JOB_NUM_NODES * ${SLURM_GPUS_ON_NODE:-0}))
    freewheel train "$recipe" run.dir="$run" cluster.address="$head:6379" cluster.gpus=$gpus cluster.wait=600 "$@" &
fi
controller=$!
trap 'kill -TERM $controller' TERM
status=0
wait $controller || wait $controller || status=$?  # a signal ends the first wait early

# Slurm may not requeue a job that has ended by itself during the grace time of a pre-emption.
preempted_at=$(squeue --noheader --jobs="$SLURM_JOB_ID" --states=RUNNING --Format=PreemptTime)
if ((status)) && [[ $preempted_at == [0-9]* ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
