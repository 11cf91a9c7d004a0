# One setting for every target, so that they share the build cache and need no C compiler.
export CGO_ENABLED = 0
IMAGE ?= ds-readiness-controller:0.1.0
ARCH ?= $(shell go env GOARCH)
SEEDS ?= 100000
SEED ?= 1
ROUNDS ?= 3

.PHONY: help build demo test test-unit simulate mutate fuzz chaos e2e bench lint compat manifests image

help: ## List the targets
	@awk -F':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-10s %s\n", $$1, $$2}' Makefile

build: ## Build bin/ds-readiness-controller
	go build -o bin/ ./cmd/...

demo: ## Watch it work on a control plane on loopback; KEEP=1 leaves that running
	@echo "The first build compiles Kubernetes, and takes several minutes."
	@go run ./hack/demo $(if $(filter-out 0,$(KEEP)),-keep)

test: ## Run the unit tests, the simulation and the integration tests
	go test -vet=off -p 1 -timeout 30m $(TESTFLAGS) ./...

test-unit: ## Run the tests that need no apiserver
	go test -vet=off ./cmd/... ./internal/... ./pkg/... ./test/simulation

simulate: ## Simulate SEEDS seeds, starting at SEED
	hack/simulate.sh $(SEED) $(SEEDS)

mutate: ## Break each verdict rule in turn, and check that a test fails
	hack/mutate.sh

fuzz: ## Fuzz the ConfigMap reader for a minute
	go test -vet=off ./pkg/config -run '^$$' -fuzz FuzzParse -fuzztime 1m -fuzzminimizetime 20x

chaos: ## Run ROUNDS of faults from SEED, under the race detector (needs a C compiler)
	go run ./hack/chaos -seed $(SEED) -rounds $(ROUNDS)

e2e: image ## Run on a real kubelet (needs root; see CONTRIBUTING.md)
	hack/e2e.sh $(IMAGE)

bench: ## Measure against the built-in controller, into dist/ (Linux; 30 minutes and 13 GiB)
	go run ./hack/bench $(BENCHFLAGS)

lint: ## Check the code, the chart and the alerts (needs golangci-lint, helm and promtool)
	hack/lint.sh

compat: ## Check that the exported Go names of each release still work (needs git)
	hack/compat.sh

manifests: ## Write deploy/*.yaml from the chart (needs helm)
	hack/manifests.sh

image: ## Write the image IMAGE for ARCH to dist/image.tar, with no Docker engine
	GOOS=linux GOARCH=$(ARCH) go build -ldflags '-s -w' -o dist/ ./cmd/...
	go run ./hack/image -binary dist/ds-readiness-controller -name $(IMAGE) -arch $(ARCH) -o dist/image.tar
