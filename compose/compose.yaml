# Fallow on Kafka, with a simulated fleet. In this folder: docker compose up
# Every port is published on loopback only. docs/deploying.md says where to look.
name: fallow

x-fallow: &fallow
  build: {context: .., dockerfile: compose/Dockerfile}
  environment:
    FALLOW_CONFIG: /etc/fallow/fallow.yaml
    PGPASSWORD: &database-password simulated
  volumes:
    - ./fallow.yaml:/etc/fallow/fallow.yaml:ro
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: on-failure
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8471/readyz')"]
    <<: &patience {interval: 5s, timeout: 5s, retries: 5, start_period: 2m}

services:
  kafka:
    image: apache/kafka:4.3.2
    environment:
      CLUSTER_ID: ZmFsbG93LXNpbXVsYXRlZA
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:19093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: STACK
      # A broker tells its clients where to connect, so the host needs a listener of its own.
      KAFKA_LISTENERS: STACK://0.0.0.0:19092,HOST://0.0.0.0:9092,CONTROLLER://kafka:19093
      KAFKA_ADVERTISED_LISTENERS: STACK://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: STACK:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      KAFKA_HEAP_OPTS: -Xmx768m
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    restart: on-failure
    healthcheck:
      # Kafka's own tools would start a JVM for each check.
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/19092"]
      <<: *patience

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: fallow
      POSTGRES_PASSWORD: *database-password
      POSTGRES_DB: fallow
    ports: ["127.0.0.1:15432:5432"]  # many machines have a PostgreSQL of their own
    volumes: ["postgres:/var/lib/postgresql/data"]
    restart: on-failure
    healthcheck:
      # Over TCP, since the server that sets up a new volume answers on the socket too.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=fallow]
      <<: *patience

  fleet:
    <<: *fallow
    command: [simulate]
    depends_on:
      kafka: &healthy {condition: service_healthy}

  # The other roles wait for the fleet, which creates the topics.
  worker:
    <<: *fallow
    command: [run, --role, worker]
    depends_on:
      fleet: *healthy

  ledger:
    <<: *fallow
    command: [run, --role, ledger]
    depends_on:
      fleet: *healthy
      postgres: *healthy

  dashboard:
    <<: *fallow
    command: [run, --role, dashboard]
    ports: ["127.0.0.1:8470:8470"]
    depends_on:
      ledger: *healthy

  # A subscriber, so that the events show in the output of `docker compose up`.
  events:
    <<: *fallow
    command: [tail]
    healthcheck: {disable: true}
    depends_on:
      fleet: *healthy

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: on-failure
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      <<: *patience

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"  # as a viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fallow.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/fallow.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/fallow.yaml:ro
      - ./grafana/fallow.json:/etc/grafana/dashboards/fallow.json:ro
      - grafana:/var/lib/grafana
    restart: on-failure
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      <<: *patience
    depends_on:
      prometheus: *healthy

volumes:
  kafka:
  postgres:
  prometheus:
  grafana:
