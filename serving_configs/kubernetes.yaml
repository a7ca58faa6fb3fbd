# Needs a PersistentVolumeClaim `models` that holds ranker/, the export base, and:
#   kubectl create configmap ranker-serving \
#     --from-file=serving_configs/models.config --from-file=serving_configs/monitoring.config
#   kubectl apply -f serving_configs/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ranker
spec:
  replicas: 2
  selector:
    matchLabels:
      app: ranker
  template:
    metadata:
      labels:
        app: ranker
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8501"
        prometheus.io/path: /monitoring/prometheus/metrics
    spec:
      automountServiceAccountToken: false
      # As process 1 the server would ignore SIGTERM, and each pod would wait to be killed.
      shareProcessNamespace: true
      nodeSelector:
        kubernetes.io/arch: amd64 # The only one that the image is built for.
      containers:
        - name: serving
          image: tensorflow/serving:2.21.0
          # In place of the image's shell script, which passes on no signal.
          command: [/usr/bin/tensorflow_model_server]
          args:
            - --port=8500
            - --rest_api_port=8501
            - --model_config_file=/config/models.config
            - --model_config_file_poll_wait_seconds=30
            - --allow_version_labels_for_unavailable_models=true
            - --monitoring_config_file=/config/monitoring.config
            # Requests beyond this many at once are refused. The default is 4 for each CPU, so this
            # raises it on up to 512 CPUs. Threads start only when they are needed.
            - --grpc_max_threads=2048
            # A version that is still being uploaded gets 30 minutes. The default is 5.
            - --max_num_load_retries=120
            - --load_retry_interval_micros=15000000
          ports:
            - name: grpc
              containerPort: 8500
            - name: http
              containerPort: 8501
          # The metadata needs an available version. The status page answers 200 even without one.
          readinessProbe:
            httpGet:
              path: /v1/models/ranker/metadata
              port: http
            periodSeconds: 5
          # The server does not drain, so let the Service stop routing to it first.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"]
          resources:
            requests:
              cpu: "1"
              memory: 2Gi # Room for three versions: two serve while the next one loads.
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - name: models
              mountPath: /models
              readOnly: true
            - name: config
              mountPath: /config
              readOnly: true
      volumes:
        - name: models
          persistentVolumeClaim:
            claimName: models
            readOnly: true
        - name: config
          configMap:
            name: ranker-serving
---
apiVersion: v1
kind: Service
metadata:
  name: ranker
spec:
  selector:
    app: ranker
  ports:
    - name: grpc
      port: 8500
      targetPort: grpc
    - name: http
      port: 8501
      targetPort: http
