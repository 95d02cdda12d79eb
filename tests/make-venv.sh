#!/usr/bin/env bash
# make-venv.sh VERSION FOLDER: a virtual environment of that Python, from PATH or else conda-forge.
set -euo pipefail
version=$1 folder=$2

python=python$version
if ! "$python" -c '' 2>/dev/null; then
  if ! command -v micromamba >/dev/null; then
    echo "$0: needs $python on PATH, or micromamba to fetch it" >&2
    exit 1
  fi
  micromamba create -q -y -p "$PWD/build/$python" -c conda-forge "python=$version"
  python=build/$python/bin/python
fi
"$python" -m venv "$folder"
