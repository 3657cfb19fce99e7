FROM rust:1.100-trixie AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked && cp target/release/keyferry /usr/local/bin/

FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libssl3t64 tzdata zlib1g \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /usr/local/bin/keyferry /usr/local/bin/
# The user is numeric so that Kubernetes can verify runAsNonRoot. The state is in Kafka, so no volume is required.
USER 65532:65532
ENTRYPOINT ["keyferry"]
CMD ["--help"]
