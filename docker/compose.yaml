# One container for each host with an InfiniBand or RoCE card. docs/guides/rdma.md has the commands.
services:
  node:
    image: lpcoll
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE: ${BASE:-debian:bookworm-slim}
    command: [lpcoll-node, /run/secrets/key, "${SSH_PORT:-2222}"]
    init: true
    # The IPoIB interface and RoCE's GIDs belong to the host's network namespace.
    network_mode: host
    devices:
      - /dev/infiniband
    ulimits:
      memlock: -1
    secrets:
      - key

secrets:
  key:
    file: ./key
