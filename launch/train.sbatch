#!/bin/bash
# Trains on any number of nodes, and requeues itself before each time limit until training is complete:
#
#   sbatch --gpus-per-node 8 --cpus-per-task 64 --mem 0 launch/train.sbatch --config job.yaml [--SETTING VALUE ...]
#
# With `doctor [--output_dir DIR]` in place of the settings, it checks the nodes instead.
#
# Submit it from a folder that all nodes share. docs/clusters.md says more.

# Your site's lines. Add a partition, an account and the like.
#SBATCH --job-name=shardtrain
#SBATCH --nodes=2
#SBATCH --time=04:00:00
##SBATCH --gpus-per-node=8
##SBATCH --cpus-per-task=64
##SBATCH --mem=0

# The number is the warning in seconds. It must cover one update and one save.
#SBATCH --signal=B:USR1@300
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append

set -u

python=(python)
srun_options=()
# A .sif file runs under Apptainer, and any other image under Pyxis. Mounts are SOURCE:TARGET, separated by commas.
mounts=$PWD:$PWD${SHARDTRAIN_MOUNTS:+,$SHARDTRAIN_MOUNTS}
case ${SHARDTRAIN_CONTAINER-} in
"") ;;
*.sif) python=(apptainer exec --nv --bind "$mounts" "$SHARDTRAIN_CONTAINER" python) ;;
*) srun_options=(--container-image "$SHARDTRAIN_CONTAINER" --container-mounts "$mounts" --container-workdir "$PWD") ;;
esac

# Some releases of srun do not inherit the job's cores, and newer ones die if these two variables disagree.
[[ ${SLURM_CPUS_PER_TASK-} ]] && srun_options+=(--cpus-per-task "$SLURM_CPUS_PER_TASK")
unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK

# torchrun reads its options from PET_* variables.
export PET_NPROC_PER_NODE=${PET_NPROC_PER_NODE:-gpu}
export PET_MAX_RESTARTS=${PET_MAX_RESTARTS:-2}
# Ends a job whose time limit is too short for it to get anywhere.
max_requeues=${SHARDTRAIN_MAX_REQUEUES:-100}

# Asks the trainer to save and exit. It deletes the stop file once it has, and leaves it if it finishes instead.
ask_to_stop() {
    mkdir "$JOB_FOLDER/asked" 2>/dev/null && : >"$JOB_FOLDER/stop"
}

# A trap interrupts `wait`, so wait until the process has really gone.
wait_for() {
    while kill -0 "$1" 2>/dev/null; do wait "$1"; done
    wait "$1"
}

# torchrun dies of SIGUSR1, and kills its ranks 30 s after SIGTERM, saved or not. So it is kept from seeing either.
run_node() {
    trap ask_to_stop TERM USR1
    # The first node's torchrun holds two connections for each rank, and many may come before its own ranks start.
    local files hard
    files=$((1024 + 128 * SLURM_JOB_NUM_NODES)) hard=$(ulimit -Hn)
    [[ $hard != unlimited ]] && ((hard < files)) && files=$hard
    [[ $(ulimit -Sn) != unlimited ]] && (($(ulimit -Sn) < files)) && ulimit -Sn "$files"
    export PET_SIGNALS_TO_HANDLE=SIGINT,SIGHUP,SIGQUIT
    export PET_RDZV_CONF=is_host=0${PET_RDZV_CONF:+,$PET_RDZV_CONF}
    [[ $SLURMD_NODENAME == "$HOST_NODE" ]] && PET_RDZV_CONF=${PET_RDZV_CONF/is_host=0/is_host=1}
    (
        trap '' TERM USR1
        exec "$@"
    ) &
    wait_for $!
}

# Starts from the job's id, so that jobs which begin together differ, and stays below the ephemeral ports.
free_port() {
    local port=$((20000 + SLURM_JOB_ID % 12000))
    while grep -qs ":$(printf %04X $port) " /proc/net/tcp /proc/net/tcp6; do ((port++)); done
    echo $port
}

previous=
for argument in "$@"; do
    if [[ $previous=$argument == --resume_from_checkpoint=* || $argument == --resume_from_checkpoint=* ]] &&
        [[ ${argument#*=} != latest ]]; then
        echo "error: this script always resumes from the latest checkpoint in output_dir. Copy yours there." >&2
        exit 1
    fi
    previous=$argument
done

export JOB_FOLDER=$PWD/.shardtrain-job-$SLURM_JOB_ID HOST_NODE=$SLURMD_NODENAME
rm -rf "$JOB_FOLDER"
mkdir "$JOB_FOLDER" || exit 1
trap 'rm -rf "$JOB_FOLDER"' EXIT

# SLURM sends this script SIGTERM only when it is ending the job, and then it is not ours to requeue.
ending=
trap 'ending=1; ask_to_stop' TERM
trap ask_to_stop USR1

host=${MASTER_ADDR:-$(sinfo --noheader --Node --all --nodes "$HOST_NODE" --format %o | head -n 1)}

command=(train "$@" --resume_from_checkpoint latest --stop_file "$JOB_FOLDER/stop")
if [[ ${1-} == doctor ]]; then
    command=("$@")
    PET_MAX_RESTARTS=0
fi

# Each $ is doubled because torchrun treats the trainer's arguments as templates.
srun --ntasks "$SLURM_JOB_NUM_NODES" --ntasks-per-node 1 --kill-on-bad-exit=1 --export ALL \
    ${srun_options[@]+"${srun_options[@]}"} \
    bash -c "$(declare -f ask_to_stop wait_for run_node)"'; run_node "$@"' run_node \
    "${python[@]}" -m torch.distributed.run --nnodes "$SLURM_JOB_NUM_NODES" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "${host:-$HOSTNAME}:${MASTER_PORT:-$(free_port)}" \
    -m shardtrain "${command[@]//\$/\$\$}" &
wait_for $!
status=$?

# mkdir and rm ask the file server, where a test for existence could be answered from a stale cache.
if [[ $ending ]] || ((status != 0)) || mkdir "$JOB_FOLDER/asked" 2>/dev/null || rm "$JOB_FOLDER/stop" 2>/dev/null; then
    exit $status
fi
if ((${SLURM_RESTART_COUNT:-0} >= max_requeues)); then
    echo "error: still unfinished after $max_requeues requeues (SHARDTRAIN_MAX_REQUEUES). Submit again to continue." >&2
    exit 1
fi
echo "Requeueing job $SLURM_JOB_ID."
rm -rf "$JOB_FOLDER"
scontrol requeue "$SLURM_JOB_ID"
