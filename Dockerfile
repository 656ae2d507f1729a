# `make images` builds each target:
#   gateway   has no torch
#   worker    runs the encoder, prefill and decode; CUDA comes in torch's wheels
#   sglang    is the worker, with a second environment for SGLang; nvcc comes in its wheels
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/triptych/bin:$PATH PYTHONUNBUFFERED=1

FROM base AS build
RUN python3 -m venv /opt/triptych
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY src src
COPY gateway gateway
COPY services services
COPY cli cli

FROM build AS build-gateway
RUN --mount=type=cache,target=/root/.cache/pip pip install -c constraints.txt ".[gateway]"

FROM build AS build-worker
# torch's default wheel is for CUDA 13, so CUDA 12 needs an index that has PyTorch's build for it.
ARG CUDA_MAJOR=13
ARG TORCH_INDEX=
RUN --mount=type=cache,target=/root/.cache/pip \
    pip install -c constraints.txt ".[hf,cuda$CUDA_MAJOR]" \
    ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"}
# pip passes over an index that lacks the pinned torch, and only warns of an unknown extra.
RUN built_for=$(python -c "import torch; print(torch.version.cuda)") \
    && if [ "${built_for%.*}" != "$CUDA_MAJOR" ]; then \
        echo "torch is built for CUDA $built_for, not $CUDA_MAJOR: check TORCH_INDEX" >&2; exit 1; \
    fi

FROM build AS build-sglang
# SGLang has no build for CUDA 12, so there this environment stays empty, and workers take HF.
ARG CUDA_MAJOR=13
# Packages to leave out, for an image that is only to be tested on a CPU.
ARG SGLANG_EXCLUDES=
COPY constraints-sglang.txt ./
RUN --mount=type=cache,target=/root/.cache/uv mkdir /opt/sglang \
    && if [ "$CUDA_MAJOR" = 13 ]; then \
        pip install uv && python3 -m venv /opt/sglang \
        && printf '%s\n' $SGLANG_EXCLUDES > excludes.txt \
        && uv pip install --python /opt/sglang --compile-bytecode --link-mode copy \
            -c constraints-sglang.txt --excludes excludes.txt ".[sglang,cuda13]"; \
    fi

FROM base AS runtime
# One uid in every image: shared-memory and CUDA IPC transfers need it. A new volume takes its
# owner from these folders.
RUN useradd --uid 10001 --create-home triptych \
    && install -d -o triptych /models /claims /secrets /home/triptych/.cache
ENV HF_HOME=/models TRIPTYCH_HOST=0.0.0.0
USER 10001
WORKDIR /home/triptych
ENTRYPOINT ["triptych"]

FROM runtime AS gateway
COPY --from=build-gateway /opt/triptych /opt/triptych
# Huge pages make copying a large request, which holds the GIL, five times as fast.
ENV GLIBC_TUNABLES=glibc.malloc.hugetlb=1
EXPOSE 8000 50051
CMD ["gateway"]

FROM runtime AS worker
# The fast paths are built at start: the CPU kernels by us, and their GPU launchers by Triton.
# The fonts are for PDFs that do not embed their own.
USER root
RUN apt-get update && apt-get install -y --no-install-recommends \
        fontconfig fonts-noto-cjk fonts-noto-core gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
USER 10001
COPY --from=build-worker /opt/triptych /opt/triptych
# GKE mounts the driver in /usr/local/nvidia, and leaves it to the image to look there.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Beside the CPU kernels, so that one volume keeps all that is compiled.
ENV TRITON_CACHE_DIR=/home/triptych/.cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/home/triptych/.cache/inductor

FROM worker AS sglang
# SGLang compiles C++ and CUDA as it starts, into ~/.cache.
USER root
RUN apt-get update && apt-get install -y --no-install-recommends g++ libnuma1 \
    && rm -rf /var/lib/apt/lists/*
USER 10001
COPY --from=build-sglang /opt/sglang /opt/sglang
# Last on the path, for its ninja.
ENV TRIPTYCH_SGLANG_PYTHON=/opt/sglang/bin/python PATH=$PATH:/opt/sglang/bin
