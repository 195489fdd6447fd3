#!/usr/bin/env bash
# Usage: check_gpu.sh [REPORT]. Trains, times and tests the kernels on this machine's GPU, and
# writes all of it to one text file. It needs torch, Triton, NumPy, SciPy and pytest.
# With pytest-xdist, the tests run in up to WORKERS processes.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
report=$(realpath -m "${1:-gpu-report-$(date +%Y%m%d-%H%M%S).txt}")
python=${PYTHON:-python}
device=${DEVICE:-cuda}
cases=${CASES:-'^OHEM function [24]x|^focal, 200000|^giou, (256|100000)'}
cd "$root"
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
unset MMLOSS_BACKEND

(set -o noclobber; : >"$report") || exit
failed=()

# A failed stage does not stop the others, because their output helps to find the cause.
run_stage() {
    local name=$1 start=$SECONDS outcome=passed
    shift
    echo "=== $name" | tee -a "$report"
    "$@" 2>&1 | tee -a "$report" || { outcome=FAILED; failed+=("$name"); }
    echo "=== $name $outcome in $((SECONDS - start)) s" | tee -a "$report"
}

run_stage machine "$python" tools/describe_machine.py "$device"
if [ ${#failed[@]} -eq 0 ]; then
    run_stage training "$python" tools/train_small_network.py --device "$device"
    run_stage benchmark "$python" tools/benchmark.py "$cases" --device "$device" --rounds 3
    pytest=("$python" -m pytest -q --tb=short --disable-warnings)
    if "$python" -c 'import xdist' 2>/dev/null; then
        pytest+=(-n auto --maxprocesses "${WORKERS:-8}" --dist worksteal)
    fi
    run_stage kernels "${pytest[@]}" tests/backends -m 'not slow'
    run_stage stress "${pytest[@]}" tests/gpu tests/compile
fi
echo "Failed stages: ${failed[*]:-none}. The report is $report" | tee -a "$report"
[ ${#failed[@]} -eq 0 ]
