#!/usr/bin/env bash
# Usage: dist_train.sh CONFIG PROCESSES [arguments of train.py]
# Reads NNODES, NODE_RANK, MASTER_ADDR, PORT and PYTHON from the environment.
set -eu
config=${1:?usage: dist_train.sh CONFIG PROCESSES [arguments of train.py]}
processes=${2:?PROCESSES is required: the number of processes (GPUs) on this machine}

exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node_rank="${NODE_RANK:-0}" --nproc_per_node="$processes" \
    --master_addr="${MASTER_ADDR:-127.0.0.1}" --master_port="${PORT:-29500}" \
    "$(dirname "$0")/train.py" "$config" --launcher pytorch "${@:3}"
