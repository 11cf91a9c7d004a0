version: "2"
run:
  build-tags: [e2e]
  timeout: 20m
linters:
  default: standard
  enable: [errorlint, gocritic, misspell, revive, unconvert, unparam]
  disable: [govet] # hack/lint.sh runs go vet itself
  exclusions:
    presets: [std-error-handling]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
