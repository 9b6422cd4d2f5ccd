#!/usr/bin/env bash
# Fills a folder with an aarch64 Python and the project's requirements, for `make test-arm`. It needs Debian's apt and
# a Python of the same version with pip, but no root: set_up_arm.sh FOLDER PYTHON TORCH
set -euo pipefail
root=$(realpath -m "$1")
mkdir -p "$root"/apt/{lists,archives}/partial "$root/proc"
touch "$root/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1)
apt+=(-o Dir::State::Lists="$root/apt/lists" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6 libgomp1
for package in "$root"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done

platforms=(--platform=manylinux_2_{17,18,24,25,26,27,28}_aarch64 --platform=manylinux2014_aarch64)
"$2" -m pip install -q --only-binary=:all: "${platforms[@]}" --target "$root/packages" \
    "$3" transformers accelerate numba psutil pytest hypothesis
# qemu looks here first. Libraries could not parse the host's file, and take the features from qemu in any case.
for core in $(seq 0 $(($(nproc --all) - 1))); do
    printf 'processor\t: %d\nFeatures\t: fp asimd\nCPU architecture: 8\nCPU implementer\t: 0x41\nCPU part\t: 0x000\n\n' "$core"
done > "$root/proc/cpuinfo"
