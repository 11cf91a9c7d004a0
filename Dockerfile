FROM --platform=$BUILDPLATFORM golang:1.26 AS build
ARG TARGETARCH
WORKDIR /src
COPY . .
RUN GOARCH=$TARGETARCH make build

FROM scratch
COPY --from=build /src/bin/ds-readiness-controller /
USER 65532:65532
ENTRYPOINT ["/ds-readiness-controller"]
