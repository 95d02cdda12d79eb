# An elastic job. Each pod's index is its rank, and a pod that is replaced joins the running job.
# The success policy is stable from Kubernetes 1.33.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: digits-checkpoints
spec:
  accessModes: [ReadWriteMany] # Any pod may write a checkpoint, and any may have to read it.
  resources:
    requests: {storage: 1Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: digits
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # A worker exits with 0 only when the training is over. A replacement that comes too late has no
  # run to join, so a Job that waited for every index would fail after it had done its work.
  successPolicy:
    rules:
      - succeededCount: 1
  # The first rule that matches decides. Any other failure counts towards backoffLimit.
  podFailurePolicy:
    rules:
      # The cluster took the pod away, whether or not the worker had time to leave.
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
      # The worker left after SIGTERM or `ringfold drain`.
      - {action: Ignore, onExitCodes: {operator: In, values: [143]}}
      # The command or its arguments are wrong, so every replacement would fail too.
      - {action: FailJob, onExitCodes: {operator: In, values: [2, 126, 127]}}
  backoffLimit: 16
  podReplacementPolicy: Failed # Kubernetes allows no other value beside a podFailurePolicy.
  template:
    spec:
      restartPolicy: Never
      # Between SIGTERM and SIGKILL, a worker must finish its step and may write a checkpoint.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 7470}
      volumes:
        - {name: checkpoints, persistentVolumeClaim: {claimName: digits-checkpoints}}
      containers:
        - name: worker
          image: ringfold:local
          args:
            - python
            - /opt/examples/elastic_digits.py
            - --epochs=250
            - --pause=0.1
            - --checkpoints=/checkpoints
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
          env:
            - name: RINGFOLD_COORDINATOR
              valueFrom:
                configMapKeyRef: {name: ringfold, key: coordinator}
            - {name: RINGFOLD_JOB, value: digits}
            - {name: RINGFOLD_WORKERS, value: "4"}
            - {name: RINGFOLD_MIN_WORKERS, value: "2"}
            - name: RINGFOLD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: RINGFOLD_TOKEN
              valueFrom:
                secretKeyRef: {name: ringfold, key: token}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
