# The operator, the agent and the aggregator. BASE is any Debian with Python 3.11 or later.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
COPY . /source
RUN python -m venv /opt/paceline \
 && /opt/paceline/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source \
 && /opt/paceline/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
# The linux path driver runs `ip`.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends iproute2 \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/paceline /opt/paceline
ENV PATH=/opt/paceline/bin:$PATH
USER 65532:65532
CMD ["paceline", "--help"]
