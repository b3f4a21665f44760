#!/bin/sh
# Tokenize on an array of CPU tasks, then train on GPUs. The GPU job is not eligible until all the tasks have succeeded.
#   examples/slurm/submit.sh RECIPE OUT SCRIPT [ARGUMENTS...]
# All three paths must be on a file system that every node mounts.
set -eu
here=$(dirname "$0")
recipe=$1 out=$2
shift 2

array=$(sbatch --parsable --array="0-$((${PARTS:-8} - 1))" "$here/prepare.sbatch" "$recipe" "$out")
sbatch --dependency="afterok:${array%%;*}" --kill-on-invalid-dep=yes "$here/train.sbatch" "$out" "$@"
