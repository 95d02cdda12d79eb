# Both images must have the same Python, at the same path. The first needs a C++ compiler only if
# `make wheels` has not been run. The second needs none.
ARG BUILD_IMAGE=python:3.12
ARG RUN_IMAGE=python:3.12-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
# pip picks the wheel that fits this Python. With --no-index it cannot take a namesake from PyPI.
RUN python3 -m venv /opt/ringfold && PATH=/opt/ringfold/bin:$PATH && export PIP_NO_CACHE_DIR=1 \
    && if ls dist/ringfold-*.whl 2>/dev/null; \
       then pip download --no-deps --no-index --find-links dist --dest /wheel ringfold; \
       else pip wheel --no-deps --wheel-dir /wheel .; fi \
    && pip install "$(echo /wheel/*.whl)[etcd,examples]"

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
