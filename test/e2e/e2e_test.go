//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
)

var image = flag.String("image", "", "the NAME:TAG in dist/image.tar")

const (
	phaseOfWorkload = "kubectl get pod workload -o jsonpath={.status.phase}"
	taintsOfNode    = "echo [$(kubectl get node node -o jsonpath='{range .spec.taints[*]}{.key}={.value}:{.effect}{end}')]"
	// A pod that is deleted, or whose container restarts, changes this.
	daemonPods = `kubectl get pods -l 'app in (agent,csi)' -o jsonpath='{range .items[*]}{.metadata.uid}{.metadata.deletionTimestamp}/{.status.containerStatuses[0].containerID} {end}'`
)

const settings = `
gate:
  require: [agent, csi]
  csiDrivers: [csi.example.com]
  rules: [{daemonSets: [network/plugin]}]
  regate: {afterReboot: true, afterUnready: 5s}
`

// configure moves in the two DaemonSets at a release. It may be given more files and more settings.
func (c *cluster) configure(release, moreFiles, moreSettings string) {
	manifests, err := os.ReadFile("testdata/daemonsets.yaml")
	if err != nil {
		c.Fatal(err)
	}
	c.run(fmt.Sprintf("ds-readiness-controller import -f %s -f %s %s | kubectl apply -f -",
		c.write("daemonsets.yaml", strings.ReplaceAll(string(manifests), "value: first", "value: "+release)),
		c.write("config.yaml", settings+moreSettings), moreFiles))
}

const monitorAddress, monitorToken = "127.0.0.1:5001", "let-me-in"

// startMonitor passes the checks that come with its token.
func (c *cluster) startMonitor() {
	c.serve(monitorAddress, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.Header.Get("Authorization") != "Bearer "+monitorToken {
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
}

func (c *cluster) expect(command, want string) {
	c.Helper()
	if got := c.run(command); got != want {
		c.Fatalf("%s:\nwant %s\ngot  %s", command, want, got)
	}
}

func TestRealNode(t *testing.T) {
	c := startCluster(t)
	colon := strings.LastIndex(*image, ":")

	t.Log("The chart's controller starts, though the only node is gated.")
	c.run("kubectl create namespace datadog && kubectl create namespace network")
	c.run("kubectl create secret generic monitor --from-literal=token=" + monitorToken)
	c.run(fmt.Sprintf("helm install ds-readiness-controller ../../deploy/chart -f testdata/values.yaml --set-string image.repository=%s,image.tag=%s", (*image)[:colon], (*image)[colon+1:]))
	c.run("kubectl rollout status deployment/ds-readiness-controller --timeout=2m")

	t.Log("A workload stays Pending until another team's pod and the Agent are Ready, and the CSI driver has registered.")
	c.await(`kubectl run workload --image=fixture:1 --overrides='{"spec":{"hostNetwork":true}}'`, "created")
	c.configure("first", "", "")
	c.await("ds-readiness-controller explain node", "(DaemonSetMissing)")
	c.run("kubectl apply -f testdata/foreign.yaml")
	c.await("kubectl get pods -l app=agent -o jsonpath='{.items[*].status.phase}'", "Running")
	c.await("ds-readiness-controller explain node", "(PodNotReady)")
	c.expect(phaseOfWorkload, "Pending")
	c.write("/run/signals/agent", "")
	c.await("ds-readiness-controller status", "PodNotReady  DaemonSet network/plugin")
	c.write("/run/signals/plugin", "")
	c.await("ds-readiness-controller explain node", "(DriverNotRegistered)")
	c.expect(phaseOfWorkload, "Pending")
	c.write("/run/signals/csi", "")
	c.await(phaseOfWorkload, "Running")

	t.Log("A surge rollout and a plain one complete. Their check gets the token that the chart has mounted.")
	c.startMonitor()
	c.configure("second", "", "rollout: {checks: [{name: monitor, interval: 1s, http: {url: 'http://"+monitorAddress+"/agent'}}]}")
	c.run("ds-readiness-controller rollout status --timeout=2m")
	c.await("kubectl get events --field-selector reason=CheckPassed -o name", "agent")
	c.run("kubectl wait daemonset --all --for=condition=RolledOut --timeout=10s")
	c.await("echo [$(kubectl get pods -l 'app in (agent,csi)' -o jsonpath='{.items[*].spec.containers[0].env[0].value}')]", "[second second]")
	c.await("kubectl get daemonsets -o jsonpath='{.items[*].status.updatedNumberScheduled}'", "1 1")
	t.Log("\n" + c.run("ds-readiness-controller status"))

	t.Log("The node is gated again while its Agent stays unready. What runs there goes on, and nothing new starts.")
	c.expect("kubectl get node node -o jsonpath='{.metadata.annotations.dsreadiness\\.io/boot-id}'", c.run("cat /proc/sys/kernel/random/boot_id"))
	c.expect("kubectl get events -n default --field-selector reason=GateClosed -o name", "")
	c.run("rm /run/signals/agent")
	c.await(taintsOfNode, "[agent.datadoghq.com/not-ready=presence:NoSchedule]")
	c.await("ds-readiness-controller explain node", "gated again because a required pod stayed unready")
	c.run(`kubectl run later --image=fixture:1 --overrides='{"spec":{"hostNetwork":true}}'`)
	c.await("kubectl get pod later -o jsonpath={.status.conditions[0].message}", "untolerated taint")
	c.expect(phaseOfWorkload, "Running")
	c.write("/run/signals/agent", "")
	c.await("kubectl get pod later -o jsonpath={.status.phase}", "Running")
	c.expect(taintsOfNode, "[]")

	c.provePrePull()

	t.Log("A drain spares both pods.")
	before := c.run(daemonPods)
	c.run("kubectl drain node --ignore-daemonsets --force --timeout=2m")
	c.expect("kubectl get pod workload --ignore-not-found", "")
	c.expect(daemonPods, before)
	c.run("kubectl uncordon node && kubectl rollout status deployment/ds-readiness-controller --timeout=2m")

	t.Log("Release restarts nothing, and the built-in controller takes the pods for up to date.")
	c.run("ds-readiness-controller release && helm uninstall ds-readiness-controller --wait")
	c.run("kubectl rollout status daemonset/agent --timeout=1m && kubectl rollout status daemonset/csi --timeout=1m")
	c.expect(daemonPods, before)
}
