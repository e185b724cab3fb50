# Builds the image with nothing but Docker, for the engine's own architecture. `make image` needs no Docker.
FROM rust:1.95-bookworm AS build
WORKDIR /src
# bpf-linker builds against rustc's own LLVM only on x86-64, so arm64 takes its authors' binary.
ARG LINKER=https://github.com/aya-rs/bpf-linker/releases/download/v0.10.3/bpf-linker-aarch64-unknown-linux-musl.tar.gz
RUN [ "$(uname -m)" != aarch64 ] || curl -fsSL "$LINKER" | tar -C /usr/local/bin -xz
# The tools come first, so that a change of the source does not install them again.
COPY scripts/setup scripts/
RUN scripts/setup build
COPY . .
RUN make image && mkdir /rootfs && scripts/rootfs dist /rootfs

# For `scripts/demo --docker`.
FROM debian:trixie-slim AS demo
RUN apt-get update && apt-get install -y --no-install-recommends docker-cli kind
WORKDIR /src
COPY scripts/tour scripts/
COPY deploy deploy
COPY --from=build /src/dist/nodeweir-image.tar dist/

FROM scratch
COPY --from=build /rootfs /
ENV PATH=/usr/local/bin
ENTRYPOINT ["nodeweir"]
CMD ["agent"]
