#!/usr/bin/env bash
# Functions that scripts/demo and scripts/smoke share: they run configs/shop.conf on the data of scripts/shop.redis.
# Source this file from the root of the repository, and set KEYFERRY to the binary to run.

# shellcheck source=scripts/servers
source scripts/servers

WAIT_TIMEOUT_SECONDS=60

temporary_directory=$(mktemp -d)
streaming_job_log=$temporary_directory/streaming-job.log
streaming_job_pid=

clean_up() {
  if [[ -n $streaming_job_pid ]]; then
    server_pids+=("$streaming_job_pid")
  fi
  stop_servers
  rm -rf "$temporary_directory"
}
trap clean_up EXIT

print_step() { printf '\n== %s\n' "$*"; }

install_shop_dependencies() {
  install_dependencies redis kafka
  ensure_installed redis-cli 'has_command redis-cli' redis-tools redis redis
  ensure_installed kcat 'has_command kcat' kcat kcat kcat
}

# Starts Redis and Kafka, exports their addresses in the variables of configs/shop.conf, and loads the data.
start_shop_servers() {
  local kafka_port controller_port
  allocate_port REDIS_PORT
  allocate_port kafka_port
  allocate_port controller_port
  export REDIS_HOST=127.0.0.1 REDIS_PORT KAFKA_SERVERS=127.0.0.1:$kafka_port
  unset REDIS_PASSWORD REDISCLI_AUTH

  print_step "Starting Redis on $REDIS_HOST:$REDIS_PORT and Kafka on $KAFKA_SERVERS"
  start_server redis "$temporary_directory/redis" "$REDIS_PORT"
  start_server kafka "$temporary_directory/kafka" "$kafka_port" "$controller_port"

  print_step "Loading scripts/shop.redis"
  run_redis_cli <scripts/shop.redis
}

# shellcheck disable=SC2120 # The scripts that source this file pass arguments.
run_redis_cli() { redis-cli -h "$REDIS_HOST" -p "$REDIS_PORT" "$@" >/dev/null; }

# read_topic TOPIC: prints the key and the value of each committed record, with NULL as the value of a tombstone.
read_topic() {
  kcat -C -e -q -Z -b "$KAFKA_SERVERS" -X isolation.level=read_committed -f '%k  %s\n' -t "$1"
}

# has_records TOPIC COUNT: succeeds if TOPIC has at least COUNT committed records.
has_records() { (($(read_topic "$1" | wc -l) >= $2)); }

# wait_until DESCRIPTION COMMAND...
# Repeats COMMAND until it succeeds. Exits after WAIT_TIMEOUT_SECONDS, or if the streaming job exits.
wait_until() {
  local description=$1 deadline=$((SECONDS + WAIT_TIMEOUT_SECONDS))
  until "${@:2}"; do
    if [[ -n $streaming_job_pid ]] && ! is_running "$streaming_job_pid"; then
      cat "$streaming_job_log" >&2
      exit_with_error "the streaming job exited during the wait for $description"
    fi
    if ((SECONDS > deadline)); then
      [[ -z $streaming_job_pid ]] || cat "$streaming_job_log" >&2
      exit_with_error "timed out after $WAIT_TIMEOUT_SECONDS s waiting for $description"
    fi
    sleep 0.1
  done
}

# wait_for_records TOPIC COUNT
# Also required after a batch job has exited, because the broker writes the commit markers asynchronously.
wait_for_records() { wait_until "$2 records in $1" has_records "$1" "$2"; }

# Starts configs/shop.conf as a streaming job in the background, and returns once it has caught up.
start_streaming_job() {
  print_step "keyferry run configs/shop.conf --set env.job.mode=STREAMING"
  "$KEYFERRY" run configs/shop.conf --set env.job.mode=STREAMING 2>"$streaming_job_log" &
  streaming_job_pid=$!
  wait_until "the log line 'caught up'" grep -qs 'caught up' "$streaming_job_log"
  cat "$streaming_job_log"
}

# Sends SIGTERM to the streaming job, and exits unless its exit code is 0.
stop_streaming_job() {
  local exit_code=0
  kill -TERM "$streaming_job_pid"
  wait "$streaming_job_pid" || exit_code=$?
  streaming_job_pid=
  if ((exit_code != 0)); then
    cat "$streaming_job_log" >&2
    exit_with_error "the streaming job exited with code $exit_code after SIGTERM, expected 0"
  fi
}
