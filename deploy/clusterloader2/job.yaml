# It has no ttlSecondsAfterFinished, so a finished job is still there when the wait for it begins.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{.Name}}
  labels:
    gpugraft.io/load-test: "true"
    stage: {{.Stage}}
spec:
  parallelism: 1
  completions: {{.Completions}}
  backoffLimit: 0
  template:
    metadata:
      labels:
        stage: {{.Stage}}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      containers:
        - name: main
          image: {{.Image}}
          imagePullPolicy: IfNotPresent
          # It fails unless exactly one GPU has arrived.
          command: [sh, -c, 'test "$(nvidia-smi -L | grep -c ^GPU)" = 1 && exec sleep {{.Seconds}}']
          resources:
          {{if .Resource}}
            limits:
              "{{StructuralData .Resource}}": 1
          {{else}}
            claims: [{name: gpu}]
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: one-gpu-0}
          {{end}}
