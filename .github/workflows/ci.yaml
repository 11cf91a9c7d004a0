name: ci
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0} # the compatibility checks build released commits
      - uses: actions/setup-go@v5
        with: {go-version-file: go.mod}
      - uses: mamba-org/setup-micromamba@v2
      # It calls make lint, compat, test, demo, chaos and e2e. The last needs root.
      - run: sudo --preserve-env env "PATH=$PATH" "GOCACHE=$(go env GOCACHE)" "GOMODCACHE=$(go env GOMODCACHE)" .ci/run
