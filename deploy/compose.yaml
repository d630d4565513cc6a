# Two shards, two elastic trainers, Prometheus and Grafana, to try paramd on one machine.
#
# The shards have no credentials. They publish no port, and their network has no route out, so only
# these containers and this machine's own users reach them. docs/security.md covers anything more.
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
  # A stop snapshots every job. The default of 10 s would kill the shards in the middle of that.
  stop_grace_period: 10m

x-settings: &settings
  PARAMD_LISTEN: 0.0.0.0:7070
  PARAMD_METRICS_LISTEN: 0.0.0.0:9090
  PARAMD_INSECURE: "true"
  PARAMD_DATA_DIR: /data
  PARAMD_SNAPSHOT_DIR: /snapshots
  # Each would otherwise count on 90% of the machine.
  PARAMD_MEMORY_LIMIT: 2GiB

services:
  shard-0:
    <<: *shard
    build: {context: .., dockerfile: deploy/Dockerfile, target: daemon}
    environment:
      <<: *settings
      PARAMD_SHARDS: "2"
      PARAMD_ADVERTISE: shard-0:7070
    volumes: ["data-0:/data", "snapshots:/snapshots"]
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
    volumes: ["data-1:/data", "snapshots:/snapshots"]

  trainer:
    <<: *confined
    image: paramd-trainer:0.1.0
    pull_policy: never
    build: {context: .., dockerfile: deploy/Dockerfile, target: trainer}
    command: [python, examples/elastic.py, --join, sine, --steps, "100000"]
    environment:
      PARAMD_ADDRESS: shard-0:7070
      PARAMD_RECONNECT_TIMEOUT: "1800"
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
  data-0:
  data-1:
  snapshots:
