# Needs the image from deploy/Dockerfile, and a secret:
#
#     openssl rand -hex 32 | kubectl create secret generic ringfold --from-file=token=/dev/stdin
apiVersion: v1
kind: ConfigMap
metadata:
  name: ringfold
data:
  coordinator: ringfold
---
apiVersion: v1
kind: Service
metadata:
  name: ringfold
spec:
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
  replicas: 1 # A SQLite store has one coordinator. Calls carry on while it restarts.
  selector:
    matchLabels: {app.kubernetes.io/name: ringfold-coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ringfold-coordinator}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would define RINGFOLD_* variables.
      securityContext: {runAsNonRoot: true, fsGroup: 7470}
      containers:
        - name: coordinator
          image: ringfold:local
          env:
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
            - {name: state, mountPath: /var/lib/ringfold}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
