# Runs configs/shop.conf every hour, with the image, ConfigMaps and Secret that stream.yaml describes.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: keyferry-shop-batch
spec:
  schedule: "0 * * * *"
  # A concurrent run would fence the run in progress, which would then fail.
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 4
      # A retry cannot fix an invalid job file (exit code 2) or the bad rows of a completed run (exit code 3).
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: { operator: In, values: [2, 3] }
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          containers:
            - name: keyferry
              image: registry.example.com/keyferry:0.1.0
              # All pods of a Job have the same run ID, so a retry resumes the run instead of repeating it.
              args: [run, /shop/configs/shop.conf, --run-id, $(RUN_ID)]
              env:
                - name: RUN_ID
                  valueFrom:
                    fieldRef: { fieldPath: "metadata.labels['job-name']" }
                - { name: REDIS_HOST, value: redis }
                - { name: KAFKA_SERVERS, value: "kafka:9092" }
              envFrom:
                - secretRef: { name: keyferry, optional: true }
              resources:
                requests: { cpu: "1", memory: 512Mi }
                limits: { memory: 512Mi }
              securityContext:
                runAsNonRoot: true
                readOnlyRootFilesystem: true
                allowPrivilegeEscalation: false
                capabilities: { drop: [ALL] }
                seccompProfile: { type: RuntimeDefault }
              volumeMounts:
                - { name: configs, mountPath: /shop/configs }
                - { name: schemas, mountPath: /shop/schemas }
                - { name: tmp, mountPath: /tmp }
          volumes:
            - { name: configs, configMap: { name: keyferry-configs } }
            - { name: schemas, configMap: { name: keyferry-schemas } }
            - { name: tmp, emptyDir: {} }
