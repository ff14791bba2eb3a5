# The files of `make image`, by the same recipe, for pipelines that want a Dockerfile:
#
#   docker buildx build -f deploy/Dockerfile --platform linux/amd64,linux/arm64 .

# Any Debian image with Go, make and gcc will do.
ARG BUILDER=golang:1.26-bookworm

FROM --platform=$BUILDPLATFORM $BUILDER AS build
ARG TARGETARCH
RUN if [ "$TARGETARCH" != "$(go env GOHOSTARCH)" ]; then \
      apt-get update && apt-get install -y --no-install-recommends "libc6-dev-$TARGETARCH-cross" \
        "gcc-$(echo "$TARGETARCH" | sed 's/amd64/x86-64/; s/arm64/aarch64/')-linux-gnu"; \
    fi
WORKDIR /src
COPY . .
# The context has no .git, so the stamp needs --build-arg COMMIT="$(hack/release/commit.sh)".
ARG COMMIT
RUN make "dist/rootfs-$TARGETARCH.tar" COMMIT="$COMMIT" && mkdir /rootfs && tar -xf "dist/rootfs-$TARGETARCH.tar" -C /rootfs

FROM scratch
COPY --from=build /rootfs /
ENV PATH=/usr/bin GPUGRAFT_HELPER=/usr/bin/gpugraft-helper GOMAXPROCS=2
ENTRYPOINT ["/usr/bin/gpugraft"]
CMD ["run"]
