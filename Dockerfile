# docker build --target gateway .   (no torch)
# docker build --target worker .    (encoder, prefill and decode; CUDA comes in torch's wheels)
FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/triptych/bin:$PATH PYTHONUNBUFFERED=1

FROM base AS build
RUN python -m venv /opt/triptych
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY src src
COPY gateway gateway
COPY services services
COPY cli cli

FROM build AS build-gateway
RUN --mount=type=cache,target=/root/.cache/pip pip install -c constraints.txt ".[gateway]"

FROM build AS build-worker
RUN --mount=type=cache,target=/root/.cache/pip pip install -c constraints.txt ".[hf,cuda13]"

FROM base AS runtime
# One uid in every image: shared-memory and CUDA IPC transfers need it. A new volume takes its
# owner from these folders.
RUN useradd --uid 10001 --create-home triptych && install -d -o triptych /models /claims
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
USER root
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
USER 10001
COPY --from=build-worker /opt/triptych /opt/triptych
