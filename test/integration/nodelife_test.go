package integration

import (
	"errors"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

var (
	uninitialized       = corev1.Taint{Key: "node.cloudprovider.kubernetes.io/uninitialized", Value: "true", Effect: corev1.TaintEffectNoSchedule}
	toleratesEveryTaint = podSpec(func(spec *corev1.PodSpec) {
		spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
	})
)

func TestBootingNode(t *testing.T) {
	both(t, func(e *env) {
		e.scripted(tc.NotReady, on("node"))
		e.roll("gate: {onTimeout: remove, schedulingTimeout: 3s}", agent("1"))
		e.AddNode("node", tc.Gated, tc.Booting)
		e.held("node", "NodeStarting", ": Starting (", "the taint goes by itself")
		e.Consistently(5*time.Second, e.gated(true, "node"))
		e.Must(errors.Join(e.metric(0, "dsreadiness_gated_nodes_by_phase", "Blocked")(),
			tc.Want(!strings.Contains(e.cli("explain", "node"), "Remove that taint"), "the advice is to remove a system taint")))

		// Its scheduling clock starts only now.
		e.Promises.Excuse("node")
		lift := e.denyAgentPods()
		booted := time.Now()
		e.FinishBoot("node")
		e.opens("node")
		e.Must(tc.Want(time.Since(booted) >= 3*time.Second, "the node timed out after %s", time.Since(booted)))
		lift()
	})
}

func TestANodeIsNotHeldForItsNetwork(t *testing.T) {
	e := beside(t)
	e.roll("", agent("1", toleratesEveryTaint))
	e.AddNode("node", tc.Gated, tc.Booting)
	e.opens("node")
}

func TestUnreachableNode(t *testing.T) {
	e := beside(t)
	e.scripted(tc.NotReady, on("node"))
	e.roll("", agent("1"))
	e.AddNode("node", tc.Gated)
	e.held("node", "PodNotReady")
	e.KillNode("node", metav1.Now())
	e.held("node", "NodeUnreachable", "Check the machine")
}

func TestLabelsComeLate(t *testing.T) {
	t.Parallel()
	for name, settings := range map[string]string{
		"skip":  "gate: {ifIneligible: skip}",
		"rules": "gate: {rules: [{nodes: pool=gpu, daemonSets: [agent]}]}",
	} {
		t.Run(name, func(t *testing.T) {
			e := beside(t)
			e.roll(settings, agent("1", selecting("pool", "gpu")))
			for _, node := range []string{"gpu", "general"} {
				e.AddNode(node, tc.Gated, tc.Tainted(uninitialized))
				e.held(node, "NodeStarting", "may not have all its labels yet")
			}
			e.ChangeNode("gpu", gpuPool, tc.Untainted(uninitialized.Key))
			e.ChangeNode("general", tc.Untainted(uninitialized.Key))
			e.opens("gpu", "general")
		})
	}
}

// reportAgain has the kubelet start the node's pods, as it does after a reboot.
func (e *env) reportAgain(node string) {
	e.T.Helper()
	e.Promises.Excuse(node)
	e.scripted(tc.NotReady, on(node))
	e.held(node, "PodNotReady")
	e.Kubelets.Script(nil)
}

func TestStatusFromBeforeARebootDoesNotCount(t *testing.T) {
	both(t, func(e *env) {
		e.roll("", agent("1"), csi("1"))
		e.opens(e.AddNodes("node", 1, tc.Gated)...)
		e.Must(equal("the boot ID", "first-boot", e.Node("node-1").Annotations[names.BootID]))
		e.Reboot("node-1")
		e.ChangeNode("node-1", tc.Gated)
		e.held("node-1", "PodNotReported", "before the node rebooted")
		e.reportAgain("node-1")
		e.opens("node-1")
		node := e.Node("node-1")
		e.Must(equal("the boot ID", node.Status.NodeInfo.BootID, node.Annotations[names.BootID]))
	})
}

func TestARebootThatNoControllerSaw(t *testing.T) {
	e := beside(t)
	e.roll("", agent("1"))
	e.opens(e.AddNodes("node", 1, tc.Gated)...)
	e.controller.Crash()
	e.ChangeNodeStatus("node-1", tc.Booting)
	e.Reboot("node-1")
	e.ChangeNode("node-1", tc.Gated)
	e.run()
	e.held("node-1", "PodNotReported")
	e.FinishBoot("node-1")
	e.opens("node-1")
}

func TestControllerWasAway(t *testing.T) {
	both(t, func(e *env) {
		const timeout = 8 * time.Second
		e.roll("gate: {onTimeout: remove, schedulingTimeout: "+timeout.String()+"}", agent("1"))
		e.controller.Crash()
		nodes := e.AddNodes("node", 10, tc.Gated)
		e.Consistently(timeout+2*time.Second, e.gated(true, nodes...))
		e.run()
		e.opens(nodes...)
		e.Eventually(e.metric(10, "dsreadiness_gate_openings_total", "Ready"))
	})
}

func TestOurOwnReplacementCausesNoTimeout(t *testing.T) {
	both(t, func(e *env) {
		const patient, hasty = "rollout: {canaryNodes: 0}\n", "gate: {onTimeout: remove, schedulingTimeout: 1s, readinessTimeout: 4s}"
		e.Kubelets.Script(func(_ *corev1.Pod, conduct *tc.Conduct) { conduct.Stop = time.Hour })
		e.roll(patient, agent("broken"))
		e.AddNode("node", tc.Gated)
		e.held("node", "PodCrashLooping")
		e.Configure(patient, agent("2"))
		e.Eventually(func() error {
			return tc.Want(len(e.pods("agent")) == 2 && strings.Contains(strings.Join(e.Writes(names.Program), " "), "DELETE"), "the failing pod is not being replaced")
		})
		e.Eventually(func() error { return tc.Want(!strings.Contains(e.cli("explain", "node"), "times out"), "a clock runs") })
		e.Configure(patient+hasty, agent("2"))
		e.Consistently(7*time.Second, e.gated(true, "node"))

		e.Kubelets.Script(nil)
		e.opens("node")
		e.Eventually(e.metric(1, "dsreadiness_gate_openings_total", "Ready"))
	})
}

func TestQuotaRaised(t *testing.T) {
	e := beside(t)
	e.SetQuota(corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("50m")})
	e.roll("", agent("1"))
	e.AddNode("node", tc.Gated)
	e.held("node", "PodRefused", "exceeded quota")
	// By now a back-off that doubled without a low limit would wait over 15 s.
	e.Eventually(func() error { return tc.Want(e.podCreations() >= 6, "%d tries", e.podCreations()) })
	e.SetQuota(corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("1")})
	tc.Within(t, 15*time.Second, e.has("agent", census{"agent:1": 1}))
	e.opens("node")
}
