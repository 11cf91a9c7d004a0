# Helm 4 takes a post-renderer only as a plugin. This one needs the binary on PATH.
apiVersion: v1
type: postrenderer/v1
name: ds-readiness-controller
version: 0.1.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: ds-readiness-controller
      args: [import, --filename=-, --passthrough]
