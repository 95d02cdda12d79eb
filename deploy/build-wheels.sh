#!/usr/bin/env bash
# Builds two manylinux wheels in dist/: one for Python 3.11, and an abi3 one for all later Pythons.
#
# The compiler comes from conda-forge, with the headers and libraries of an old glibc, so the wheels
# do not depend on the system that built them. The tools are kept in build/wheels.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/build/wheels
machine=$(uname -m)

if ! command -v micromamba >/dev/null; then
  echo "$0: needs micromamba, to fetch a compiler and two Pythons from conda-forge" >&2
  exit 1
fi

# fetch NAME PACKAGE...: makes the environment $tools/NAME, unless it already has those packages.
fetch() {
  local folder=$tools/$1
  shift
  [ "$(cat "$folder/packages" 2>/dev/null)" != "$*" ] || return 0
  rm -rf "$folder"
  micromamba create -q -y -p "$folder" --override-channels -c conda-forge "$@"
  echo "$*" >"$folder/packages"
}

# build PYTHON_VERSION PIP_ARGUMENT...
build() {
  fetch "python$1" "python=$1" pip
  "$tools/python$1/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$unchecked" "${@:2}" .
}

platform=linux-${machine/x86_64/64}
fetch compiler "gxx_impl_$platform=14" "sysroot_$platform=2.28"
# This compiler adds its own folder to the run-time search path of all that it links. A wheel would
# then look for libraries in that folder on the user's machine.
sed -i 's/%{!static:-rpath [^}]*}//' "$tools"/compiler/lib/gcc/*/*/specs

# A wheel has its own OpenSSL too, since those before 3.1 make no use of vector AES instructions.
fetch openssl "openssl>=3.5" libopenssl-static
export CMAKE_ARGS="-DOPENSSL_ROOT_DIR=$tools/openssl -DOPENSSL_USE_STATIC_LIBS=ON"

export CXX=$tools/compiler/bin/$machine-conda-linux-gnu-g++ CXXFLAGS=
# Old systems lack a C++20 library, so the extension has its own. It exports none of that library's
# symbols, which could otherwise be mixed with those of the copy that JAX and PyTorch load.
echo '{ global: PyInit_*; local: *; };' >"$tools/exports"
export LDFLAGS="-static-libstdc++ -Wl,--version-script=$tools/exports"

unchecked=$(mktemp -d)
trap 'rm -r "$unchecked"' EXIT
build 3.11
build 3.12 --config-settings wheel.py-api=cp312

PATH=$tools/python3.12/bin:$PATH
python -m pip install --quiet --root-user-action ignore abi3audit auditwheel patchelf
abi3audit --strict "$unchecked"/*-abi3-*.whl
rm -f dist/ringfold-*.whl
# jaxlib's own wheels need glibc 2.27. auditwheel refuses an extension that uses a newer symbol.
auditwheel repair --plat "manylinux_2_27_$machine" --only-plat -w dist "$unchecked"/*.whl
