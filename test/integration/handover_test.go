package integration

import (
	"net/http"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

// A kubelet that stops pods at once lets the built-in controller into the gap before a hand-over.
func TestRolloutsWithInstantKubelets(t *testing.T) {
	both(t, func(e *env) {
		e.Kubelets.Script(func(_ *corev1.Pod, conduct *tc.Conduct) { conduct.Stop = 0 })
		e.AddNodes("node", 12)
		for _, tag := range []string{"1", "2", "3"} {
			e.roll("", agent(tag, tc.MaxUnavailable("2")))
		}
		e.Eventually(e.has("agent", census{"agent:3": 12}))
	})
}

// Each hand-over comes after the old pod is gone, so the built-in controller creates a pod beside the surge pod.
func TestLateHandOverOfASurgePod(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		nodes                int
		start, builtinCreate time.Duration
	}{
		"both pods are of one second":         {nodes: 8},
		"the next node could be surging then": {nodes: 3, start: 2 * time.Second, builtinCreate: 1500 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			e := beside(t)
			e.AddNodes("node", c.nodes)
			e.roll("", agent("1", tc.MaxSurge("1")))
			e.Kubelets.Script(func(pod *corev1.Pod, conduct *tc.Conduct) {
				conduct.Start, conduct.Stop = c.start, 0
				// A node that is left with the built-in controller's pod is then down for a while.
				if pod.Annotations[names.Origin] == "" {
					conduct.Start = 2 * time.Second
				}
			})
			e.DelayPodRequests(names.Program, http.MethodPatch, 300*time.Millisecond)
			e.DelayPodRequests(tc.BuiltinAgent, http.MethodPost, c.builtinCreate)
			e.roll("", agent("2", tc.MaxSurge("1")))
			e.Eventually(e.has("agent", census{"agent:2": c.nodes}))
			tally := e.Promises.Tally("agent")
			e.Must(tc.Want(tally.Created > 2*c.nodes, "no hand-over was late"))
			e.Must(equal("most nodes with two pods, and with none", []int{1, 0}, []int{tally.MostDoubled, tally.MostDown}))
		})
	}
}

// The DaemonSet orphans its pods while the old pod's delete is on its way. A pod that was handed to it then would be collected.
func TestOrphanedInMidHandOver(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 1)
	e.roll("", agent("1", tc.MaxSurge("1")))
	e.DelayPodRequests(names.Program, http.MethodDelete, time.Minute)
	e.Configure("", agent("2", tc.MaxSurge("1")))
	e.Eventually(func() error { return contains(e.controller.Log(), "(the new pod is available)") })
	before := e.stored("agent")
	e.Must(e.Client.AppsV1().DaemonSets(tc.Namespace).Delete(e.Context, "agent", metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationOrphan)}))
	e.Eventually(func() error { return tc.Want(e.stored("agent").UID != before.UID, "the DaemonSet is not stored again") })
	e.DelayPodRequests(names.Program, http.MethodDelete, 0)
	e.rolledOut()
	e.Eventually(e.has("agent", census{"agent:2": 1}))
	e.quiet()
	e.Must(equal("most nodes with no pod", 0, e.Promises.Tally("agent").MostDown))
}
