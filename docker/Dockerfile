# lpcoll with what it needs to compare IPoIB and verbs between hosts. From the repository's root:
#
#   docker build -f docker/Dockerfile -t lpcoll [--build-arg BASE=ubuntu:24.04] .
#
# BASE is any Debian or Ubuntu image whose python3 is 3.10 or later.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS runtime
ARG DEBIAN_FRONTEND=noninteractive
# The server's generated keys would be the same in every copy of the image; lpcoll-node brings its own.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ibverbs-providers libibverbs1 openssh-client openssh-server python3 \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*

FROM runtime AS build
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv
COPY . /src
# MPI only starts the ranks and carries their addresses, so PyPI's small MPICH will do.
RUN python3 -m venv /opt/lpcoll && /opt/lpcoll/bin/pip install --no-cache-dir '/src[mpich]'

FROM runtime
COPY --from=build /opt/lpcoll /opt/lpcoll
COPY docker/lpcoll-node /usr/local/bin/
ENV PATH=/opt/lpcoll/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
CMD ["python", "-m", "lpcoll.info"]
