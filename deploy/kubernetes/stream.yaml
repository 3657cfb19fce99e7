# Runs two instances that share the two splits of configs/shop-stream.conf. Push the Dockerfile's image to your
# registry, set its name and your servers' addresses below, and then run:
#
#   kubectl create configmap keyferry-configs --from-file=configs
#   kubectl create configmap keyferry-schemas --from-file=schemas
#   kubectl create secret generic keyferry --from-env-file=FILE    # REDIS_PASSWORD=..., if Redis requires it
#   kubectl apply -f deploy/kubernetes/stream.yaml
#
# The state is in Kafka and a new owner fences the previous one, so a Deployment with rolling updates is safe.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: keyferry-shop
spec:
  replicas: 2
  selector:
    matchLabels: { app: keyferry-shop }
  template:
    metadata:
      labels: { app: keyferry-shop }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      # With service links, a Service named redis would set REDIS_PORT to a URL.
      enableServiceLinks: false
      containers:
        - name: keyferry
          image: registry.example.com/keyferry:0.1.0
          args: [run, /shop/configs/shop-stream.conf]
          env:
            - { name: REDIS_HOST, value: redis }
            - { name: KAFKA_SERVERS, value: "kafka:9092" }
            - { name: REGISTRY_URL, value: "http://schema-registry:8081" }
            - { name: METRICS_LISTEN, value: "0.0.0.0:9464" }
          envFrom:
            - secretRef: { name: keyferry, optional: true }
          ports:
            - { name: metrics, containerPort: 9464 }
          # An outage of Redis or Kafka fails only /readyz: keyferry retries, and a restart would not help.
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
          # 64 MB, plus 40 bytes and the key length per row. Size for all rows: one instance may own both splits.
          resources:
            requests: { cpu: 250m, memory: 512Mi }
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
