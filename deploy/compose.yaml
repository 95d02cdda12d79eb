# A coordinator, and elastic workers that train on the digits:
#
#     docker compose up --scale worker=4
name: ringfold

x-ringfold: &ringfold
  image: ringfold:local
  pull_policy: never
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  coordinator:
    <<: *ringfold
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        BUILD_IMAGE: ${BUILD_IMAGE:-python:3.12}
        RUN_IMAGE: ${RUN_IMAGE:-python:3.12-slim}
    environment:
      XDG_STATE_HOME: /run # It makes its token in /run/ringfold, so none is committed or typed.
    volumes: ["state:/var/lib/ringfold", "token:/run/ringfold"]
    ports: ["127.0.0.1:7470:7470", "127.0.0.1:7480:7480"]
    restart: unless-stopped
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import http.client as h; c = h.HTTPConnection("127.0.0.1", 7480); c.request("GET", "/healthz"); exit(c.getresponse().status != 200)
      interval: 3s
      start_period: 30s

  worker:
    <<: *ringfold
    depends_on:
      coordinator: {condition: service_healthy}
    command: [python, /opt/examples/elastic_digits.py, --epochs=10000, --pause=0.1]
    environment:
      RINGFOLD_COORDINATOR: coordinator
      RINGFOLD_JOB: digits
      RINGFOLD_MIN_WORKERS: 1
      RINGFOLD_TOKEN_FILE: /run/ringfold/token
    volumes: ["token:/run/ringfold:ro"]
    restart: on-failure

volumes:
  state:
  token:
