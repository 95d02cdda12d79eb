# An elastic job. Each pod's index is its rank, and a pod that is replaced joins the running job.
apiVersion: batch/v1
kind: Job
metadata:
  name: digits
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 16
  # A preempted pod is replaced, and does not count as a failure.
  podFailurePolicy:
    rules:
      - {action: Ignore, onExitCodes: {operator: In, values: [143]}}
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # For one step and a checkpoint.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: worker
          image: ringfold:local
          args: [python, /opt/examples/elastic_digits.py, --epochs=250, --pause=0.1]
          env:
            - {name: RINGFOLD_COORDINATOR, value: ringfold}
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
