# Builds the image with nothing but Docker, for the engine's own architecture. `make image` needs no Docker.
FROM rust:1.95-bookworm AS build
WORKDIR /src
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
