//go:build e2e

package e2e

import (
	"fmt"
	"net"
	"time"
)

const (
	pullTakes    = 20 * time.Second
	agentAddress = "127.0.0.1:5555"
	slowPod      = "kubectl get pods -l app=slow -o jsonpath='{.items[*].metadata.uid}{.items[*].metadata.deletionTimestamp}'"
)

// slowAgent rolls without surge, and listens on a port for as long as it runs. Its image holds one static binary, and no shell.
func slowAgent(image, initContainers string) string {
	return fmt.Sprintf(`
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: slow}
spec:
  selector: {matchLabels: {app: slow}}
  template:
    metadata: {labels: {app: slow}}
    spec:
      hostNetwork: true
      initContainers: [%s]
      containers: [{name: agent, image: %q, args: [listen, %q]}]
`, initContainers, image, agentAddress)
}

func inRegistry(tag string) string { return registryAddress + "/agent:" + tag }

func (c *cluster) releaseSlowAgent(manifest, rollout string) {
	c.configure("second", "-f "+c.write("slow.yaml", manifest), "daemonSets: {slow: {rollout: {"+rollout+"}}}")
}

// gapDuring returns for how long nothing listened on the Agent's port, while a release was rolled out.
func (c *cluster) gapDuring(manifest, rollout string) time.Duration {
	done, result := make(chan struct{}), make(chan time.Duration, 1)
	go func() {
		var gap time.Duration
		for last, ticks := time.Now(), time.Tick(20*time.Millisecond); ; {
			select {
			case <-done:
				result <- gap
				return
			case <-ticks:
			}
			if connection, err := net.Dial("tcp", agentAddress); err == nil {
				_ = connection.Close()
			} else {
				gap += time.Since(last)
			}
			last = time.Now()
		}
	}()
	c.releaseSlowAgent(manifest, rollout)
	c.run("ds-readiness-controller rollout status slow --timeout=3m")
	close(done)
	return <-result
}

func (c *cluster) provePrePull() {
	r := c.startRegistry(map[string]time.Duration{"first": pullTakes, "second": pullTakes, "root": 0})
	c.releaseSlowAgent(slowAgent("fixture:1", ""), "")
	c.run("ds-readiness-controller rollout status slow --timeout=2m")

	c.Log("With prePull, the node is without its Agent for a fifth of the time at most.")
	without := c.gapDuring(slowAgent(inRegistry("first"), ""), "")
	with := c.gapDuring(slowAgent(inRegistry("second"), ""), "prePull: true")
	c.Logf("With a pull of %s, the node had no Agent for %.1f s without prePull, and for %.1f s with it.", pullTakes, without.Seconds(), with.Seconds())
	if without < pullTakes || with == 0 || 5*with > without {
		c.Error("the gap has not shrunk fivefold")
	}

	c.Log("It also pulls for init containers, an image that runs as root, and a digest that is there already.")
	there := registryAddress + "/agent@" + r.manifests["first"].Digest.String()
	c.releaseSlowAgent(slowAgent(there, fmt.Sprintf("{name: init, image: %q, args: [probe, /fixture]}", inRegistry("root"))), "prePull: true")
	c.run("ds-readiness-controller rollout status slow --timeout=2m")
	c.await(`kubectl get events --field-selector reason=Pulled -o jsonpath='{range .items[*]}{.involvedObject.name} {.message}{"\n"}{end}' | grep ^pull-slow-`,
		"Successfully pulled image \""+inRegistry("root"))
	c.expect("kubectl get events --field-selector reason=PrePullFailed -o name", "")

	c.Log("A tag that does not exist is rejected, and the Agent's pod stays.")
	before := c.run(slowPod)
	c.releaseSlowAgent(slowAgent(inRegistry("mistyped"), ""), "prePull: true, progressDeadline: 10s")
	c.await("ds-readiness-controller rollout history slow", "its image cannot be pulled")
	c.await("echo [$(kubectl get pods -l dsreadiness.io/pre-pull -o name)]", "[]")
	c.expect(slowPod, before)
}
