# Both images must have the same Python, at the same path. The first also needs a C++ compiler.
ARG BUILD_IMAGE=python:3.12
ARG RUN_IMAGE=python:3.12-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY protos protos
COPY server server
COPY worker worker
RUN python3 -m venv /opt/ringfold && /opt/ringfold/bin/pip install --no-cache-dir '.[examples]'

FROM ${RUN_IMAGE}
# As process 1, Python would ignore SIGTERM and reap no orphans.
RUN command -v tini || (apt-get update && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/*)
RUN install -d -o 7470 -g 7470 -m 700 /var/lib/ringfold /run/ringfold
COPY --from=build /opt/ringfold /opt/ringfold
COPY examples /opt/examples
ENV PATH=/opt/ringfold/bin:$PATH PYTHONUNBUFFERED=1 HOME=/tmp
USER 7470:7470
EXPOSE 7470 7480
ENTRYPOINT ["tini", "--"]
CMD ["ringfold", "coordinator", "--listen=0.0.0.0:7470", "--http=0.0.0.0:7480", \
     "--state-dir=/var/lib/ringfold"]
