# Builds the image with nothing but Docker, for the engine's own architecture. `make image` needs no Docker.
FROM rust:1.95-bookworm AS build
WORKDIR /src
# bpf-linker builds against rustc's own LLVM only on x86-64, so arm64 takes its authors' binary.
# That binary must have rustc's major version of LLVM, which is 22.
ARG LINKER=https://github.com/aya-rs/bpf-linker/releases/download/v0.10.4/bpf-linker-aarch64-unknown-linux-musl.tar.zst
ARG LINKER_SHA256=c3638cd3cb735ff85705905a07e0df61c0f9426480334c8e2efe5cb92fd9d3de
RUN [ "$(uname -m)" != aarch64 ] || { \
      apt-get update && apt-get install -y --no-install-recommends zstd \
      && curl -fsSL -o /tmp/linker.tar.zst "$LINKER" \
      && echo "$LINKER_SHA256  /tmp/linker.tar.zst" | sha256sum --check --strict \
      && tar -C /usr/local/bin --zstd -xf /tmp/linker.tar.zst \
      && rm /tmp/linker.tar.zst \
      && bpf-linker --version; }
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
