# Two shards, two elastic trainers, Prometheus and Grafana, to try paramd on one machine.
#
# The first start makes certificates and a token, in a volume that only the shards and the trainers
# mount. `down --volumes` deletes them with the job.
name: paramd

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-shard: &shard
  <<: *confined
  image: paramd:0.1.0
  pull_policy: never
  networks: [cluster]
  restart: unless-stopped
  # A stop snapshots every job. When this runs out, the shards are killed in the middle of that.
  stop_grace_period: 24h

# Holds a shard's memory while the shard's container is down, so that a crash loses no step.
x-keeper: &keeper
  <<: *confined
  image: paramd:0.1.0
  pull_policy: never
  command: [--keeper, --data-dir=/data]
  network_mode: none
  restart: unless-stopped

x-settings: &settings
  PARAMD_LISTEN: 0.0.0.0:7070
  PARAMD_METRICS_LISTEN: 0.0.0.0:9090
  PARAMD_TLS_CERT: /credentials/tls.crt
  PARAMD_TLS_KEY: /credentials/tls.key
  PARAMD_TLS_CA: /credentials/ca.crt
  PARAMD_TOKEN_FILE: /credentials/token
  PARAMD_CREDENTIALS: /credentials # For paramctl.
  PARAMD_DATA_DIR: /data
  PARAMD_SNAPSHOT_DIR: /snapshots
  PARAMD_GRACE_SECONDS: "86400" # As stop_grace_period.
  # Each would otherwise count on 90% of the machine.
  PARAMD_MEMORY_LIMIT: 2GiB

services:
  credentials:
    <<: *confined
    image: paramd:0.1.0
    pull_policy: never
    entrypoint: [paramctl, credentials, /credentials, shard-0, shard-1]
    network_mode: none
    volumes: ["credentials:/credentials"]

  keeper-0:
    <<: *keeper
    volumes: ["data-0:/data"]

  keeper-1:
    <<: *keeper
    volumes: ["data-1:/data"]

  shard-0:
    <<: *shard
    build: {context: .., dockerfile: deploy/Dockerfile, target: daemon}
    environment:
      <<: *settings
      PARAMD_SHARDS: "2"
      PARAMD_ADVERTISE: shard-0:7070
    volumes: ["data-0:/data", "snapshots:/snapshots", "credentials:/credentials:ro"]
    depends_on:
      credentials: {condition: service_completed_successfully}
      keeper-0: {condition: service_started}
    healthcheck:
      test: [CMD, paramctl, status, --wait, --timeout, "4"]
      interval: 5s
      start_period: 10m

  shard-1:
    <<: *shard
    environment:
      <<: *settings
      PARAMD_SHARD_INDEX: "1"
      PARAMD_COORDINATOR: shard-0:7070
      PARAMD_ADVERTISE: shard-1:7070
    volumes: ["data-1:/data", "snapshots:/snapshots", "credentials:/credentials:ro"]
    depends_on:
      credentials: {condition: service_completed_successfully}
      keeper-1: {condition: service_started}

  trainer:
    <<: *confined
    image: paramd-trainer:0.1.0
    pull_policy: never
    build: {context: .., dockerfile: deploy/Dockerfile, target: trainer}
    command: [python, examples/elastic.py, --join, sine, --steps, "100000"]
    environment:
      PARAMD_ADDRESS: shard-0:7070
      PARAMD_RECONNECT_TIMEOUT: "1800"
      PARAMD_CREDENTIALS: /credentials
    volumes: ["credentials:/credentials:ro"]
    tmpfs: [/tmp]
    networks: [cluster]
    init: true # As process 1, Python would ignore SIGTERM.
    restart: on-failure
    deploy: {replicas: 2}
    depends_on:
      shard-0: {condition: service_healthy}
      shard-1: {condition: service_started}

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
    networks: [cluster, default]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/paramd.json
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/paramd.yaml:ro
      - ./dashboard.json:/etc/grafana/paramd.json:ro
    ports: ["127.0.0.1:3000:3000"]

networks:
  cluster: {internal: true}

volumes:
  credentials:
  data-0:
  data-1:
  snapshots:
