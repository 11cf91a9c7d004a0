package integration

// A node can open before one of our pods is Ready there. It must get that pod once: from us, or from the built-in controller.

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

const onlyGPUNodesWait = "gate: {rules: [{nodes: pool=gpu, daemonSets: [agent]}]}"

// eachGotOnePod waits for the Agents of some nodes, and fails if more than those were ever created.
func (e *env) eachGotOnePod(nodes int) {
	e.T.Helper()
	created := func() error { return equal("pods created", nodes, e.Promises.Tally("agent").Created) }
	e.Eventually(e.has("agent", census{"agent:1 unready": nodes}))
	e.Eventually(created)
	e.Consistently(time.Second, created)
}

func TestANodeThatOpensAtOnceGetsOnePod(t *testing.T) {
	t.Parallel()
	const nodes = 20
	t.Run("it waits for nothing", func(t *testing.T) {
		e := beside(t)
		e.scripted(tc.NotReady, everyPod)
		e.roll(onlyGPUNodesWait, agent("1"))
		e.opens(e.AddNodes("node", nodes, tc.Gated)...)
		e.eachGotOnePod(nodes)
	})
	t.Run("it joins in a bypass", func(t *testing.T) {
		e := beside(t)
		e.scripted(tc.NotReady, everyPod)
		e.roll("", agent("1"))
		e.cli("gate", "bypass", "--for", "1h")
		e.Promises.Excuse(tc.Names("node", nodes)...)
		e.opens(e.AddNodes("node", nodes, tc.Gated)...)
		e.eachGotOnePod(nodes)
	})
}

func TestAnOpeningWaitsForACreateThatIsUnderWay(t *testing.T) {
	e := beside(t)
	e.scripted(tc.NotReady, everyPod)
	var creating atomic.Bool
	proxy := e.Proxy()
	proxy.Intercept(func(r *http.Request) tc.Fault {
		if r.Method == http.MethodPost && strings.HasSuffix(r.URL.Path, "/pods") {
			creating.Store(true)
			return tc.Delay
		}
		return tc.NoFault
	})
	e.Configure("gate: {rules: [{conditions: [Checked=True]}, {nodes: pool=gpu, daemonSets: [agent]}]}", agent("1"))
	e.run(proxy.Flag())
	e.rolledOut()

	e.AddNode("node", tc.Gated)
	e.Eventually(func() error { return tc.Want(creating.Load(), "no pod is being created") })
	e.ChangeNodeStatus("node", condition("Checked", corev1.ConditionTrue))
	e.opens("node")
	e.Must(equal("pods when the node opened", 1, len(e.pods("agent"))))
	e.Consistently(tc.DelayedBy, func() error { return equal("pods", 1, len(e.pods("agent"))) })
	e.eachGotOnePod(1)
}

func TestANodeThatMayNotOpenGetsItsPodFromUs(t *testing.T) {
	e := beside(t)
	e.scripted(tc.NotReady, everyPod)
	e.AddNode("node", tc.Gated)
	lift := e.denyOpening("node")
	e.Configure(onlyGPUNodesWait, agent("1"))
	e.run()
	e.event("GateRemovalRefused")
	e.Eventually(e.has("agent", census{"agent:1 unready": 1}))
	// The next try waits for the pod to be seen, which must not hide the refusal.
	e.Consistently(time.Second, e.metric(0, "dsreadiness_gated_nodes_by_phase", "Opening"))
	e.held("node", "RemovalRefused")
	lift()
	e.opens("node")
	e.eachGotOnePod(1)
}

func TestANodeThatFailsToOpenGetsItsPodFromUs(t *testing.T) {
	e := beside(t)
	e.failToOpen(tc.FailEarly)
}

// The third patch fails 6 s after the first, and then the node gets its pod. Back-off alone would leave it no sure gap until the eighth.
func TestAPatchThatIsSlowToFailDoesNotKeepANodeFromItsPod(t *testing.T) {
	e := beside(t)
	if patches := e.failToOpen(tc.FailSlowly); patches < 3 || patches > 4 {
		t.Errorf("the node got its pod after %d patches, want 3 or 4", patches)
	}
}

// failToOpen fails each patch of a new node until that has its pod, and returns their number.
func (e *env) failToOpen(fault tc.Fault) (patches int) {
	e.scripted(tc.NotReady, everyPod)
	proxy := e.Proxy()
	proxy.Intercept(func(r *http.Request) tc.Fault {
		if r.Method == http.MethodPatch && r.URL.Path == "/api/v1/nodes/node" {
			patches++
			return fault
		}
		return tc.NoFault
	})
	e.Configure(onlyGPUNodesWait, agent("1"))
	e.run(proxy.Flag())
	e.AddNode("node", tc.Gated)
	e.Eventually(e.has("agent", census{"agent:1 unready": 1}))
	e.Must(e.gated(true, "node")())
	proxy.Intercept(nil)
	e.opens("node")
	e.eachGotOnePod(1)
	return patches
}
