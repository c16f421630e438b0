# A training image. From the repository's root:
#   docker build --file examples/Dockerfile --tag paceline-trainer:0.1.0 .
ARG BASE=python:3.11-slim

FROM ${BASE}
# Empty, if BASE has its own torch. An extra index can supply a build for CPUs or another CUDA.
ARG PACKAGES="torch==2.13.* numpy"
ARG PIP_EXTRA_INDEX_URL
# Without the verbs library and its providers, NCCL falls back from RDMA to TCP in silence.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers \
 && rm -rf /var/lib/apt/lists/*
RUN if [ -n "$PACKAGES" ]; then python -m pip install --no-cache-dir $PACKAGES; fi
# Only a script that calls the library needs this. An instrumented job is given its own copy.
RUN --mount=target=/source python -m pip install --no-cache-dir --no-deps /source/agents/torch-wheel
COPY examples/pipeline/*.py /app/
USER 65532:65532
CMD ["torchrun", "/app/train.py"]
