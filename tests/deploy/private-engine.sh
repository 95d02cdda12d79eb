#!/usr/bin/env bash
# private-engine.sh COMMAND...: runs COMMAND beside a Docker engine that exists only for it.
#
# Both run in a new network namespace, so the system's engine, firewall and ports are untouched.
# Nothing can be pulled from there, so the base images are stand-ins made of Debian's packages.
# Downloads and image layers are kept in build/engine.
set -euo pipefail
cd "$(dirname "$0")/../.."
cache=$PWD/build/engine
python=${PYTHON:-python3}

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
  echo "$0: needs root, on Debian" >&2
  exit 1
fi

# unpack NAME APT_ARGUMENT...: puts the packages' files in $cache/NAME without installing them.
unpack() {
  local folder=$cache/$1 package
  shift
  [ ! -d "$folder" ] || return 0
  mkdir -p "$folder.debs/partial"
  (cd "$folder.debs" && apt-get -qq -o APT::Sandbox::User=root -o Dir::Cache::archives="$PWD" "$@")
  for package in "$folder.debs"/*.deb; do
    mkdir -p "$folder.part"
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$folder.part"
  done
  mv "$folder.part" "$folder"
  rm -r "$folder.debs"
}

# unpack_system NAME PACKAGE...: the same, with all that they depend on, as a root file system.
unpack_system() {
  local name=$1 folder
  shift
  [ ! -d "$cache/$name" ] || return 0
  for folder in bin sbin lib lib64; do
    mkdir -p "$cache/$name.part/usr/$folder"
    ln -sfn "usr/$folder" "$cache/$name.part/$folder"
  done
  install -d -m 1777 "$cache/$name.part/tmp"
  unpack "$name" install -y --download-only --no-install-recommends \
    -o Dir::State::status=/dev/null dash coreutils mawk libc-bin "$@" >/dev/null
}

fetch() {
  command -v iptables >/dev/null && command -v ip >/dev/null ||
    apt-get install -y -qq iptables iproute2
  unpack programs download docker.io containerd runc tini
  unpack_system run-image python3 libstdc++6 tini
  unpack_system etcd-image etcd-server etcd-client openssl
  unpack_system build-image python3-venv python3-dev g++
  if [ ! -d "$cache/build-image/wheels" ]; then
    local version set
    version=$(readlink "$cache/run-image/usr/bin/python3")
    for set in build image; do
      "$python" -m pip download --quiet --only-binary :all: --python-version "${version#python}" \
        --dest "$cache/wheels" --requirement <("$python" tests/requirements.py $set)
    done
    mv "$cache/wheels" "$cache/build-image/wheels"
  fi
  command -v docker-compose >/dev/null ||
    micromamba create -q -y -p "$cache/compose" -c conda-forge docker-compose
}

start_engine() {
  echo '{}' >"$runtime/daemon.json"
  "${inside[@]}" dockerd --ip-masq=false --host "$DOCKER_HOST" --data-root "$cache/data" \
    --config-file "$runtime/daemon.json" --exec-root "$runtime/exec" --pidfile "$runtime/pid" \
    >"$cache/dockerd.log" 2>&1 &
  engine=$!
  for _ in $(seq 120); do
    docker version >/dev/null 2>&1 && return
    kill -0 "$engine" 2>/dev/null || break
    sleep 0.5
  done
  echo "$0: the engine did not start: see $cache/dockerd.log" >&2
  exit 1
}

stop_engine() {
  if [ -n "${engine:-}" ] && kill "$engine" 2>/dev/null; then wait "$engine" || true; fi
  ip netns delete "$namespace"
  umount "$runtime/exec/netns/default" 2>/dev/null || true
  rm -rf "$runtime"
}

import_image() {
  docker image inspect "stand-in/$1" >/dev/null 2>&1 ||
    tar -c -C "$cache/$1" . | docker import --change 'ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels' \
      --change 'ENV PATH=/usr/sbin:/usr/bin' - "stand-in/$1"
}

PATH=$cache/programs/usr/sbin:$cache/programs/usr/bin:$PATH:$cache/compose/bin
fetch

namespace=ringfold-engine-$$
inside=(nsenter "--net=/run/netns/$namespace")
runtime=$(mktemp -d) # A socket's path must be short.
ip netns add "$namespace"
trap stop_engine EXIT
ip -n "$namespace" link set lo up

export DOCKER_HOST=unix://$runtime/docker.sock DOCKER_CONFIG=$runtime/client DOCKER_BUILDKIT=0
start_engine
import_image build-image
import_image run-image
import_image etcd-image

export BUILD_IMAGE=stand-in/build-image RUN_IMAGE=stand-in/run-image
export ETCD_BASE_IMAGE=stand-in/etcd-image PRIVATE_ENGINE=1
"${inside[@]}" "$@"
