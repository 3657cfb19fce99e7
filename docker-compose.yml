# Streams the data of scripts/shop.redis to Kafka as Avro. For evaluation only: no service requires authentication.
#
#   docker compose up --build -d
#   docker compose exec redis redis-cli HSET user:1 city York
#   docker compose exec registry kafka-avro-console-consumer --bootstrap-server kafka:19092 \
#     --topic shop-avro.user --from-beginning --isolation-level read_committed
#
# The published ports are the defaults of the jobs in configs/, so those jobs also run from the host.

name: keyferry

services:
  redis:
    image: redis:8
    ports: ["127.0.0.1:6379:6379"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 1s
      retries: 30

  load-shop:
    image: redis:8
    command: [sh, -c, "redis-cli -h redis < /shop.redis"]
    volumes: ["./scripts/shop.redis:/shop.redis:ro"]
    depends_on:
      redis: { condition: service_healthy }

  kafka:
    image: apache/kafka:4.4.0
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      # The advertised address differs between clients on the host and clients in other containers.
      KAFKA_LISTENERS: HOST://:9092,CONTAINERS://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,CONTAINERS://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      # The defaults of the next three settings require more than one broker.
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 5s
      retries: 30

  registry:
    image: confluentinc/cp-schema-registry:8.0.0
    ports: ["127.0.0.1:8081:8081"]
    environment:
      SCHEMA_REGISTRY_HOST_NAME: registry
      SCHEMA_REGISTRY_LISTENERS: http://0.0.0.0:8081
      SCHEMA_REGISTRY_KAFKASTORE_BOOTSTRAP_SERVERS: PLAINTEXT://kafka:19092
    healthcheck:
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/8081"]
      interval: 2s
      retries: 60
    depends_on:
      kafka: { condition: service_healthy }

  keyferry:
    build: .
    command: [run, /shop/configs/shop-stream.conf]
    restart: on-failure
    read_only: true
    ports: ["127.0.0.1:9464:9464"]
    environment:
      REDIS_HOST: redis
      KAFKA_SERVERS: kafka:19092
      REGISTRY_URL: http://registry:8081
      METRICS_LISTEN: 0.0.0.0:9464
    volumes:
      - ./configs:/shop/configs:ro
      - ./schemas:/shop/schemas:ro
    depends_on:
      load-shop: { condition: service_completed_successfully }
      registry: { condition: service_healthy }
