# Every engine, on the last CUDA that MinkowskiEngine compiles with. Build from the repository's root:
#   docker build -f docker/Dockerfile -t sparsefuse .
FROM nvidia/cuda:11.8.0-devel-ubuntu22.04

# Python 3.13 is the last that spconv is built for, and this Ubuntu's own is too old.
# Ubuntu replaces its packages in place, so a pinned version would stop installing.
ARG DEBIAN_FRONTEND=noninteractive
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gpg-agent software-properties-common \
    && add-apt-repository -y ppa:deadsnakes/ppa \
    && apt-get install -y --no-install-recommends \
        build-essential libopenblas-dev python3.13-dev python3.13-venv \
        libegl1 libgl1 libgomp1 libusb-1.0-0 \
    && rm -rf /var/lib/apt/lists/*

# Compiled kernels and parsed rooms are kept on the runs volume. VENV is read by the Makefile.
ENV PATH=/opt/venv/bin:$PATH VENV="" PIP_NO_CACHE_DIR=1 \
    SPARSEFUSE_CACHE=/sparsefuse/work_dirs/.cache TRITON_CACHE_DIR=/sparsefuse/work_dirs/.cache/triton \
    NUMBA_CACHE_DIR=/sparsefuse/work_dirs/.cache/numba
RUN python3.13 -m venv /opt/venv \
    && pip install --no-cache-dir torch==2.7.1 --index-url https://download.pytorch.org/whl/cu118 \
    && pip install --no-cache-dir spconv-cu118==2.3.8 open3d==0.20.0 \
        hypothesis==6.179.0 pytest==9.2.0 pytest-xdist==3.9.0

WORKDIR /sparsefuse
ARG TORCH_CUDA_ARCH_LIST="7.0 7.5 8.0 8.6 8.9 9.0+PTX"
COPY tools/install_engines.sh tools/
RUN SPARSEFUSE_WHEELS=/tmp/wheels bash tools/install_engines.sh && rm -rf /tmp/wheels

RUN useradd --create-home --uid 1000 sparsefuse
COPY --chown=sparsefuse . .
RUN pip install --no-cache-dir --editable . && mkdir data work_dirs && chown sparsefuse . data work_dirs

USER 1000
VOLUME ["/sparsefuse/data", "/sparsefuse/work_dirs"]
CMD ["python", "tools/train.py", "configs/pvc_spconv_s3dis.py"]
