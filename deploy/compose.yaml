# Elastic workers that train on the digits, with one coordinator, or with two that share etcd:
#
#     docker compose up --scale worker=4
#     docker compose --profile etcd up --scale etcd-worker=4
name: ringfold

x-confined: &confined
  pull_policy: never
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-coordinator: &coordinator
  <<: *confined
  image: ringfold:local
  restart: unless-stopped
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import http.client as h; c = h.HTTPConnection("127.0.0.1", 7480); c.request("GET", "/healthz"); exit(c.getresponse().status != 200)
    interval: 3s
    start_period: 30s

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile
  args:
    BUILD_IMAGE: ${BUILD_IMAGE:-python:3.12}
    RUN_IMAGE: ${RUN_IMAGE:-python:3.12-slim}

x-etcd-coordinator: &etcd-coordinator
  <<: *coordinator
  profiles: [etcd]
  command:
    - ringfold
    - coordinator
    - --listen=0.0.0.0:7470
    - --http=0.0.0.0:7480
    - --store=etcd://etcd:2379/ringfold
  environment:
    XDG_STATE_HOME: /run
    ETCDCTL_CACERT: /run/etcd/tls.crt
    ETCDCTL_CERT: /run/etcd/tls.crt
    ETCDCTL_KEY: /run/etcd/tls.key
    RINGFOLD_COORDINATOR: coordinator-a,coordinator-b # For `docker compose exec`.
  volumes: ["token:/run/ringfold", "etcd-certificate:/run/etcd:ro"]

x-worker: &worker
  <<: *confined
  image: ringfold:local
  command: [python, /opt/examples/elastic_digits.py, --epochs=10000, --pause=0.1]
  volumes: ["token:/run/ringfold:ro"]
  restart: on-failure

x-job: &job
  RINGFOLD_JOB: digits
  RINGFOLD_MIN_WORKERS: 1
  RINGFOLD_TOKEN_FILE: /run/ringfold/token

services:
  coordinator:
    <<: *coordinator
    profiles: [""] # It runs when no profile is named.
    build: *build
    environment:
      XDG_STATE_HOME: /run # It makes its token in /run/ringfold, so none is committed or typed.
    volumes: ["state:/var/lib/ringfold", "token:/run/ringfold"]
    ports: ["127.0.0.1:7470:7470", "127.0.0.1:7480:7480"]

  worker:
    <<: *worker
    profiles: [""]
    depends_on:
      coordinator: {condition: service_healthy}
    environment: {<<: *job, RINGFOLD_COORDINATOR: coordinator}

  etcd:
    <<: *confined
    profiles: [etcd]
    image: ringfold-etcd:local
    build:
      dockerfile: etcd.Dockerfile
      args:
        ETCD_BASE_IMAGE: ${ETCD_BASE_IMAGE:-debian:stable-slim}
    command:
      - sh
      - -ec
      - >-
        cd /run/etcd; [ -s tls.crt ] || openssl req -x509 -newkey rsa:3072 -nodes -days 3650
        -subj /CN=etcd -addext subjectAltName=DNS:etcd -keyout tls.key -out tls.crt;
        exec etcd --advertise-client-urls=https://etcd:2379
    volumes: ["etcd:/var/lib/etcd", "etcd-certificate:/run/etcd"]
    restart: unless-stopped
    healthcheck:
      test: cd /run/etcd && etcdctl --endpoints=https://etcd:2379 --cacert=tls.crt --cert=tls.crt --key=tls.key endpoint health
      interval: 3s
      start_period: 30s

  coordinator-a:
    <<: *etcd-coordinator
    hostname: coordinator-a
    build: *build
    depends_on:
      etcd: {condition: service_healthy}
    ports: ["127.0.0.1:7470:7470", "127.0.0.1:7480:7480"]

  coordinator-b:
    <<: *etcd-coordinator
    hostname: coordinator-b
    depends_on:
      coordinator-a: {condition: service_healthy}
    ports: ["127.0.0.1:7471:7470", "127.0.0.1:7481:7480"]

  etcd-worker:
    <<: *worker
    profiles: [etcd]
    depends_on:
      coordinator-b: {condition: service_healthy}
    environment: {<<: *job, RINGFOLD_COORDINATOR: "coordinator-a,coordinator-b"}

volumes:
  state:
  token:
  etcd:
  etcd-certificate:
