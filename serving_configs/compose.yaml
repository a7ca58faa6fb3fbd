# MODELS is the folder that holds ranker/, the export base:
#   MODELS="$PWD/models" docker compose -f serving_configs/compose.yaml up
services:
  serving:
    image: tensorflow/serving:${SERVING_TAG:-2.21.0}
    platform: linux/amd64 # The only one that the image is built for.
    command:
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
      # Read the note in batching.config first.
      # - --enable_batching=true
      # - --batching_parameters_file=/config/batching.config
    ports:
      # Loopback only: the server has no authentication, and any caller can reload its config.
      - "127.0.0.1:8500:8500"
      - "127.0.0.1:8501:8501"
    volumes:
      - type: bind
        source: ${MODELS:?Set MODELS to the absolute path of the folder that holds ranker}
        target: /models
        read_only: true
      - type: bind
        source: .
        target: /config
        read_only: true
    # As process 1, the image's shell and the server itself would both ignore SIGTERM.
    init: true
    restart: unless-stopped
