#!/usr/bin/env bash
# Builds the sdist, and the wheel from that. Then uses the wheel as a new user would: outside the
# checkout, with only the core dependencies. Usage: tests/package/check_wheel.sh UV PYTHON
set -euo pipefail
uv=$(realpath "$1") python=$2
checkout=$(realpath "$(dirname "$0")/../..")
home=$(mktemp -d)
trap 'rm -rf "$home"' EXIT
cd "$home"
unset PYTHONPATH
export STEELKIT_CACHE_DIR=$home/cache

"$uv" build --quiet --python "$python" --out-dir dist "$checkout"
"$uv" venv --quiet --python "$python" env
"$uv" pip install --quiet --python env dist/*.whl

# Nothing is missing, such as py.typed or the source that Triton reads, and nothing is added.
diff -r --exclude=__pycache__ "$checkout/src/steelkit" env/lib/python*/site-packages/steelkit

env/bin/steelkit bench --quick
env/bin/steelkit info
env/bin/steelkit cache clear
rmdir cache

if env/bin/python -c "import steelkit.torch" 2>refusal; then
    echo "PyTorch came with the core dependencies" >&2
    exit 1
fi
grep --fixed-strings 'pip install "steelkit[torch]"' refusal
