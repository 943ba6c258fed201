#!/usr/bin/env bash
# Builds MinkowskiEngine and torch-scatter from their PyPI sources, against the installed torch, and installs them.
#
#   tools/install_engines.sh [minkowski] [scatter]      both by default
#
# Needs a C++ compiler, Python's headers and OpenBLAS (Debian, Ubuntu: build-essential python3-dev libopenblas-dev).
# With a CUDA build of torch and the matching nvcc it builds for the GPU (MinkowskiEngine on CUDA 11 only).
#
#   PYTHON                the interpreter to install into (python)
#   SPARSEFUSE_WHEELS     where built wheels are kept (~/.cache/sparsefuse/wheels)
#   MAX_JOBS              compilers run at once, about 3 GB each (the core count, at most 4)
#   TORCH_CUDA_ARCH_LIST  the GPUs to build for; required where none is visible, as in `docker build`
set -euo pipefail

python=$("${PYTHON:-python}" -c 'import sys; print(sys.executable)')
export MAX_JOBS=${MAX_JOBS:-$(( $(nproc) < 4 ? $(nproc) : 4 ))}
[ $# -gt 0 ] || set -- minkowski scatter

cuda=$("$python" -c 'import torch; print(torch.version.cuda or "")')
target=cpu
if [ -z "$cuda" ]; then
  :
elif ! nvcc --version 2>/dev/null | grep -q "release ${cuda%%.*}\."; then
  echo "No nvcc for CUDA $cuda is on PATH, so these builds will run on the CPU only." >&2
elif [ -z "${TORCH_CUDA_ARCH_LIST:-}" ] && ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "No GPU is visible and TORCH_CUDA_ARCH_LIST is not set, so these builds will run on the CPU only." >&2
else
  target=cuda${TORCH_CUDA_ARCH_LIST:+-${TORCH_CUDA_ARCH_LIST//[; ]/_}}
fi
abi=$("$python" -c 'import sysconfig, torch; print(sysconfig.get_config_var("SOABI"), torch.__version__, sep="-")')
recipe=$(sha256sum <"$0" | cut -c1-8)  # a changed patch must not be served an old wheel
wheels=${SPARSEFUSE_WHEELS:-${XDG_CACHE_HOME:-$HOME/.cache}/sparsefuse/wheels}/$abi-$target-$recipe
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Fetches a source archive without running its setup.py, checks it, and unpacks it as $scratch/source.
unpack() {
  # These old packages need an old setuptools. It stays out of the environment, where torch wants a new one.
  [ -d "$scratch/tools" ] || "$python" -m pip install --quiet --target "$scratch/tools" 'setuptools<75' ninja unearth
  rm -rf "$scratch/source" "$scratch/archive" && mkdir "$scratch/source" "$scratch/archive"
  with_tools "$python" -m unearth --no-binary --download "$scratch/archive" "$1" >/dev/null
  echo "$2  $(echo "$scratch"/archive/*.tar.gz)" | sha256sum --check --quiet
  tar -C "$scratch/source" --strip-components=1 -xf "$scratch"/archive/*.tar.gz
  cd "$scratch/source"
}

with_tools() {
  PYTHONPATH=$scratch/tools PATH=$scratch/tools/bin:$PATH "$@"
}

build_minkowski() {
  unpack MinkowskiEngine==0.5.4 b1879c00d0b0b1d30ba622cce239886a7e3c78ee9da1064cdfe2f64c2ab15f94
  sed -i '/^run_command("pip", "uninstall"/d' setup.py
  # Python 3.10 moved Sequence to collections.abc.
  find MinkowskiEngine -name '*.py' -exec sed -i \
    -e 's/^from collections import Sequence, namedtuple/from collections import namedtuple\nfrom collections.abc import Sequence/' \
    -e 's/^from collections import Sequence/from collections.abc import Sequence/' {} +
  # Since torch 1.11 the headers that this file includes no longer define a tensor.
  sed -i 's|^#include <ATen/cuda/CUDAContext.h>|#include <ATen/core/Tensor.h>\n&|' src/spmm.cu
  local device=--cpu_only
  case $target:$cuda in
    cuda*:11.*) device=--force_cuda ;;
    cuda*) echo "MinkowskiEngine does not compile with CUDA $cuda, only with 11, so it is built for the CPU." >&2 ;;
  esac
  with_tools "$python" setup.py bdist_wheel --blas=openblas "$device"
}

build_scatter() {
  unpack torch-scatter==2.1.2 69b3aa435f2424ac6a1bfb6ff702da6eb73b33ca0db38fb26989c74159258e47
  local device=FORCE_CUDA
  [ "$target" != cpu ] || device=FORCE_ONLY_CPU
  with_tools env "$device=1" "$python" setup.py bdist_wheel
}

for package in "$@"; do
  case $package in
    minkowski | scatter) ;;
    *) echo "unknown package '$package'; choose from: minkowski, scatter" >&2 && exit 2 ;;
  esac
  if [ ! -d "$wheels/$package" ]; then
    ("build_$package")
    mkdir -p "$wheels"
    staging=$(mktemp -d -p "$wheels")  # renamed into place, so that a cut-off build is never taken for a wheel
    cp "$scratch"/source/dist/*.whl "$staging"
    mv -T "$staging" "$wheels/$package"
  fi
  "$python" -m pip install --quiet --no-deps --force-reinstall "$wheels/$package"/*.whl
done
