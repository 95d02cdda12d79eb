# Two coordinators that share etcd, in place of ../coordinator.yaml. They need the same secret.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ringfold
data:
  coordinator: ringfold-0.ringfold,ringfold-1.ringfold
---
apiVersion: v1
kind: Service
metadata:
  name: ringfold
spec:
  clusterIP: None # Workers reach each pod by its own name.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: ringfold-coordinator}
  ports:
    - {name: grpc, port: 7470}
    - {name: http, port: 7480}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ringfold
spec:
  serviceName: ringfold
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: ringfold-coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ringfold-coordinator}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would define RINGFOLD_* variables.
      securityContext: {runAsNonRoot: true, fsGroup: 7470}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: ringfold-coordinator}
      volumes:
        - {name: etcd, secret: {secretName: ringfold-etcd, defaultMode: 0440}}
      containers:
        - name: coordinator
          image: ringfold:local
          args:
            - ringfold
            - coordinator
            - --listen=0.0.0.0:7470
            - --http=0.0.0.0:7480
            - --store=etcd://etcd-0.etcd:2379,etcd-1.etcd:2379,etcd-2.etcd:2379/ringfold
          env:
            - {name: ETCDCTL_CACERT, value: /run/etcd/tls.crt}
            - {name: ETCDCTL_CERT, value: /run/etcd/tls.crt}
            - {name: ETCDCTL_KEY, value: /run/etcd/tls.key}
            - name: RINGFOLD_TOKEN
              valueFrom:
                secretKeyRef: {name: ringfold, key: token}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: http, containerPort: 7480}
          # Kubernetes' gRPC probes cannot speak TLS.
          readinessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: etcd, mountPath: /run/etcd, readOnly: true}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ringfold-coordinator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: ringfold-coordinator}
