# Three members of etcd. They need the image from deploy/etcd.Dockerfile, and a certificate:
#
#     openssl req -x509 -newkey rsa:3072 -nodes -days 3650 -subj /CN=etcd -keyout tls.key \
#       -addext subjectAltName=DNS:etcd-0.etcd,DNS:etcd-1.etcd,DNS:etcd-2.etcd -out tls.crt
#     kubectl create secret tls ringfold-etcd --cert=tls.crt --key=tls.key
apiVersion: v1
kind: Service
metadata:
  name: etcd
spec:
  clusterIP: None
  publishNotReadyAddresses: true # No member is ready until it has found the others.
  selector: {app.kubernetes.io/name: ringfold-etcd}
  ports:
    - {name: clients, port: 2379}
    - {name: peers, port: 2380}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: etcd
spec:
  serviceName: etcd
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: ringfold-etcd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ringfold-etcd}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would define ETCD_* variables.
      securityContext: {runAsNonRoot: true, fsGroup: 7470}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: ringfold-etcd}
      volumes:
        - {name: certificate, secret: {secretName: ringfold-etcd, defaultMode: 0440}}
      containers:
        - name: etcd
          image: ringfold-etcd:local
          args:
            - etcd
            - --name=$(POD)
            - --advertise-client-urls=https://$(POD).etcd:2379
            - --initial-advertise-peer-urls=https://$(POD).etcd:2380
            - --initial-cluster=etcd-0=https://etcd-0.etcd:2380,etcd-1=https://etcd-1.etcd:2380,etcd-2=https://etcd-2.etcd:2380
            - --listen-peer-urls=https://0.0.0.0:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --peer-cert-file=/run/etcd/tls.crt
            - --peer-key-file=/run/etcd/tls.key
            - --peer-trusted-ca-file=/run/etcd/tls.crt
            - --peer-client-cert-auth
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          readinessProbe:
            httpGet: {path: /health, port: 2381}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
            - {name: certificate, mountPath: /run/etcd, readOnly: true}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ringfold-etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: ringfold-etcd}
