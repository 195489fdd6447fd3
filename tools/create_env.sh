#!/bin/sh
# Usage: create_env.sh SPEC.yml PREFIX. Builds a conda environment with micromamba, mamba or conda.
set -eu
spec=$1
prefix=$(pwd)/$2
tools=$(pwd)/.tools

# An existing environment is updated in place, which keeps the packages that the user added.
action=create
if [ -d "$prefix" ]; then
    action=update
    python_version=$(sed -n 's/^ *- python=//p' "$spec")
    if [ ! -x "$prefix/bin/python$python_version" ] || [ ! -d "$prefix/conda-meta" ]; then
        echo "$2 is not a conda environment with Python $python_version, which $spec requires." \
            "Delete it (rm -rf $2) and run make again." >&2
        exit 1
    fi
fi

if ! command -v micromamba >/dev/null; then
    for tool in mamba conda; do
        if command -v $tool >/dev/null; then
            CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
                exec $tool env $action --quiet --prefix "$prefix" --file "$spec"
        fi
    done
    if [ ! -x "$tools/micromamba/bin/micromamba" ]; then
        python3 -m pip install --quiet --upgrade --target "$tools/rattler" py-rattler
        PYTHONPATH=$tools/rattler python3 "$(dirname "$0")/fetch_micromamba.py" "$tools/micromamba"
    fi
    PATH=$tools/micromamba/bin:$PATH
fi
[ $action = create ] || action=install
exec micromamba $action --yes --quiet --prefix "$prefix" --file "$spec"
