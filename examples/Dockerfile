# A training image. From the repository's root:
#   docker build --file examples/Dockerfile --tag paceline-trainer:0.1.0 .
ARG BASE=python:3.11-slim

FROM ${BASE}
# Empty, if BASE has its own torch. An extra index can supply a build for CPUs or another CUDA.
ARG PACKAGES="torch==2.13.* numpy"
ARG PIP_EXTRA_INDEX_URL
RUN if [ -n "$PACKAGES" ]; then python -m pip install --no-cache-dir $PACKAGES; fi
# The training process needs none of the operator's dependencies.
RUN --mount=target=/source python -m pip install --no-cache-dir --no-deps /source
COPY examples/pipeline/*.py /app/
USER 65532:65532
CMD ["torchrun", "/app/train.py"]
