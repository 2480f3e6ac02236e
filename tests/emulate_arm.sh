#!/usr/bin/env bash
# Runs the CPU tests on an aarch64 Python, under QEMU. Needs Debian 12 and its qemu-user.
# ARM_CPU=max,sve=off,pauth=off adds the dot instructions of i8mm and bf16.
# Arguments replace the default choice of tests. Everything is kept in .venv-arm.
set -euo pipefail
cd "$(dirname "$0")/.."
home=$PWD/.venv-arm

if [[ ! -x $home/python ]]; then
    mkdir -p "$home/lists/partial" "$home/packages"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o Dir::State::Lists="$home/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$home")
    "${apt[@]}" update
    (cd "$home/packages" && "${apt[@]}" download python3.11-minimal libpython3.11-{minimal,stdlib} \
        libc6 libgcc-s1 libstdc++6 zlib1g libexpat1 libffi8 libssl3 libbz2-1.0 liblzma5 libuuid1)
    for package in "$home"/packages/*.deb; do dpkg -x "$package" "$home/root"; done

    # This PyTorch for Arm needs no CUDA, but pip reads its requirements as if for this machine.
    pip=(python3 -m pip install --quiet --target "$home/site" --python-version 3.11 --only-binary :all:
        --platform=manylinux{_2_28,_2_27,2014}_aarch64)
    "${pip[@]}" --no-deps torch==2.9.1
    "${pip[@]}" numpy llvmlite ml_dtypes platformdirs hypothesis pytest{,-timeout,-xdist} \
        filelock fsspec jinja2 networkx sympy typing_extensions

    # Tests start sys.executable, so that has to be this script.
    cat >"$home/python" <<'END'
#!/bin/sh
home=$(dirname "$0")
export PYTHONHOME="$home/root/usr" PYTHONPATH="$home/site:$home/../src"
exec qemu-aarch64 -cpu "${ARM_CPU:-neoverse-n1}" -L "$home/root" -0 "$0" "$home/root/usr/bin/python3.11" "$@"
END
    chmod +x "$home/python"
fi

[[ $# -gt 0 ]] || set -- --ignore=tests/{backends/cuda,backends/cpu/test_machine_code.py} \
    --ignore=tests/{package/test_bench.py,models/test_generate.py}
# QEMU 7.2 fails an assertion of its own when a forked child starts a thread.
exec "$home/python" -m pytest -q -n auto --timeout 1200 -k "not fork" "$@"
