# For those who publish images. `make image` writes the same files without Docker.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN make build && mkdir /rootfs && scripts/rootfs dist /rootfs

FROM scratch
COPY --from=build /rootfs /
ENV PATH=/usr/local/bin
ENTRYPOINT ["nodeweir"]
CMD ["agent"]
