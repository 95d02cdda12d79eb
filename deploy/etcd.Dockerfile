# Debian's etcd, for compose's profile and the manifests in kubernetes/etcd.
ARG ETCD_BASE_IMAGE=debian:stable-slim

FROM ${ETCD_BASE_IMAGE}
RUN command -v etcd || (apt-get update && apt-get install -y --no-install-recommends \
    etcd-server etcd-client openssl && rm -rf /var/lib/apt/lists/*)
RUN install -d -o 7470 -g 7470 -m 700 /var/lib/etcd /run/etcd
USER 7470:7470
ENV ETCD_DATA_DIR=/var/lib/etcd/data ETCD_LISTEN_CLIENT_URLS=https://0.0.0.0:2379
# One certificate in /run/etcd serves as the authority, the server's and the clients'.
ENV ETCD_CERT_FILE=/run/etcd/tls.crt ETCD_KEY_FILE=/run/etcd/tls.key \
    ETCD_TRUSTED_CA_FILE=/run/etcd/tls.crt ETCD_CLIENT_CERT_AUTH=true
CMD ["etcd"]
