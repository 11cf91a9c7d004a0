package integration

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

const regateSoon = "gate: {regate: {afterUnready: 2s, maxNodes: 2}}\n"

// tryTaints is a dry run of a patch of a node's taints by the controller's ServiceAccount.
func (e *env) tryTaints(node string, taints ...corev1.Taint) error {
	nodes := kubernetes.NewForConfigOrDie(e.ServiceAccount()).CoreV1().Nodes()
	body := patch.JSON(patch.Object{"spec": patch.Object{"taints": taints}})
	return tc.Err(nodes.Patch(e.Context, node, types.MergePatchType, body, metav1.PatchOptions{DryRun: dryRun}))
}

// allowRegate returns once the wider policy is in force.
func (e *env) allowRegate() *env {
	e.T.Helper()
	e.Install("policies/allow-regate.yaml")
	e.awaitNodePolicy()
	e.AddNode("probe")
	e.Eventually(func() error { return e.tryTaints("probe", tc.Gate) })
	e.Must(e.Client.CoreV1().Nodes().Delete(e.Context, "probe", metav1.DeleteOptions{}))
	return e
}

// openFleet adds nodes that open, and that the test is going to harm.
func (e *env) openFleet(size int) []string {
	e.T.Helper()
	nodes := e.AddNodes("node", size, tc.Gated)
	e.opens(nodes...)
	e.Promises.Excuse(nodes...)
	return nodes
}

// watchRegating returns the most nodes that have been gated at one time from now on.
func (e *env) watchRegating() func() int {
	e.Eventually(func() error {
		gated, _ := e.CountGated()
		return equal("gated nodes", 0, gated)
	})
	var mu sync.Mutex
	gated, most := sets.New[string](), 0
	e.OnNode(func(node *corev1.Node) {
		mu.Lock()
		defer mu.Unlock()
		if gated.Delete(node.Name); tc.IsGated(node) {
			most = max(most, gated.Insert(node.Name).Len())
		}
	})
	return func() int {
		mu.Lock()
		defer mu.Unlock()
		return most
	}
}

func (e *env) gatedNodes(among []string) []string {
	return slices.DeleteFunc(slices.Clone(among), func(name string) bool { return !tc.IsGated(e.Node(name)) })
}

func everyPod(*corev1.Pod) bool { return true }

func TestEveryAgentTurnsUnready(t *testing.T) {
	both(t, func(e *env) {
		const settings = "gate: {regate: {afterUnready: 2s, maxNodes: 25%}}"
		e.allowRegate().roll(settings, agent("1"))
		nodes := e.openFleet(10)
		most, stays := e.watchRegating(), e.unrestarted("agent")
		e.scripted(tc.NotReady, everyPod)
		limited := func() error {
			return errors.Join(e.metric(2, "dsreadiness_regated_nodes")(), e.metric(8, "dsreadiness_unready_open_nodes", "MaxNodes")(),
				contains(e.cli("status"), "Gated: 2 of 10", "Open, with a required pod down: 8 nodes", "MaxNodes"))
		}
		e.Eventually(limited)
		e.event("GateClosed", "has not been Ready for 2s")
		e.event("RegateLimitReached", "allows 2")
		gated := e.gatedNodes(nodes)
		e.held(gated[0], "PodNotReady", "gated again because a required pod stayed unready")
		e.restart()
		e.Eventually(limited)
		e.Must(equal("gated nodes", gated, e.gatedNodes(nodes)))

		// A node that recovers opens, and another takes its slot.
		e.scripted(tc.NotReady, func(pod *corev1.Pod) bool { return !on(gated[0])(pod) })
		e.opens(gated[0])
		e.Eventually(e.metric(7, "dsreadiness_unready_open_nodes", "MaxNodes"))
		e.Kubelets.Script(nil)
		e.opens(nodes...)
		e.quiet()
		e.Must(errors.Join(stays(), equal("most nodes gated", 2, most()), e.metric(0, "dsreadiness_unready_open_nodes")(),
			equal("the mark", "", e.Node(gated[0]).Annotations[names.Regated])))
	})
}

func TestTheVerySameTaintComesBack(t *testing.T) {
	e := beside(t).allowRegate()
	own := corev1.Taint{Key: tc.Gate.Key, Value: "own", Effect: corev1.TaintEffectNoSchedule}
	e.roll(regateSoon, agent("1", toleratesDedicated))
	e.AddNode("node", tc.Tainted(dedicated), tc.Tainted(own))
	e.opens("node")
	e.Promises.Excuse("node")
	e.scripted(tc.NotReady, everyPod)
	e.held("node", "PodNotReady")
	e.Must(equal("taints", []corev1.Taint{dedicated, own}, e.Node("node").Spec.Taints))
}

func TestPassingTroubleGatesNothing(t *testing.T) {
	e := beside(t).allowRegate()
	e.roll("gate: {regate: {afterReboot: true, afterUnready: 8s, maxNodes: 100%}}", agent("1"))
	e.openFleet(3)
	most := e.watchRegating()

	// One node flaps, and the kubelet of another is away for longer than afterUnready, with no reboot.
	e.KillNode("node-2", metav1.Now())
	for range 2 {
		e.scripted(tc.NotReady, on("node-1"))
		e.Eventually(e.has("agent", census{"agent:1": 1, "agent:1 unready": 2}))
		e.Consistently(5*time.Second, e.gated(false, "node-1"))
		e.Kubelets.Script(nil)
		e.Eventually(e.has("agent", census{"agent:1": 2, "agent:1 unready": 1}))
		e.Consistently(time.Second, e.gated(false, "node-1"))
	}
	e.ReviveNode("node-2")
	e.Eventually(e.has("agent", census{"agent:1": 3}))
	e.quiet()
	e.Must(equal("most nodes gated", 0, most()))
}

func TestGatedAgainAfterAReboot(t *testing.T) {
	both(t, func(e *env) {
		e.AddNode("never-gated")
		e.allowRegate().roll("gate: {regate: {afterReboot: true}}", agent("1"))
		e.openFleet(1)
		for _, node := range []string{"node-1", "never-gated"} {
			e.Eventually(func() error { return equal("the boot ID", "first-boot", e.Node(node).Annotations[names.BootID]) })
			e.Reboot(node)
			e.held(node, "PodNotReported", "gated again because it rebooted")
			e.Eventually(e.metric(1, "dsreadiness_gate_regatings_total", "Reboot"))
			e.event("GateClosed", node+": Gated the node again, as the node has rebooted")
			e.restart()
			e.held(node, "PodNotReported")
			e.reportAgain(node)
			e.opens(node)
		}
		e.quiet()
	})
}

func TestRegatingSwitchedOff(t *testing.T) {
	e := beside(t).allowRegate()
	e.roll(regateSoon, agent("1"))
	nodes := e.openFleet(2)
	e.scripted(tc.NotReady, everyPod)
	e.Eventually(e.gated(true, nodes...))
	e.AddNode("new", tc.Gated)

	e.Configure("gate: {readinessTimeout: 2s}", agent("1"))
	e.opens(nodes...)
	e.event("GateOpened", "gate.regate has been switched off")
	e.held("new", "PodNotReady")
	// They are still shown.
	e.Eventually(func() error {
		return errors.Join(e.metric(2, "dsreadiness_unready_open_nodes", "RegateOff")(), contains(e.cli("status"), "Open, with a required pod down: 2 nodes"),
			contains(e.cli("explain", "node-1"), "is open", "PodNotReady", "afterUnready is not in force"))
	})
}

// Otherwise the node would open, and be gated again at once for its reboot.
func TestSwitchingOffAfterUnreadyOpensNoNodeThatHasRebooted(t *testing.T) {
	e := beside(t).allowRegate()
	e.roll("gate: {regate: {afterReboot: true, afterUnready: 1s, maxNodes: 2}}", agent("1"))
	nodes := e.openFleet(2)
	e.scripted(tc.NotReady, everyPod)
	e.Eventually(e.gated(true, nodes...))
	e.Reboot("node-1")

	e.Configure("gate: {regate: {afterReboot: true, maxNodes: 2}}", agent("1"))
	e.opens("node-2")
	onlyOneOpened := e.metric(1, "dsreadiness_gate_openings_total", "RegateOff")
	e.Eventually(onlyOneOpened)
	e.Consistently(2*time.Second, func() error { return errors.Join(onlyOneOpened(), e.gated(true, "node-1")()) })

	e.Configure("", agent("1"))
	e.opens("node-1")
}

func TestOurOwnRolloutGatesNothing(t *testing.T) {
	both(t, func(e *env) {
		const settings = "gate: {regate: {afterUnready: 1s, maxNodes: 100%}}\nrollout: {progressDeadline: 6s}"
		e.allowRegate().roll(settings, agent("1"))
		e.opens(e.AddNodes("node", 2, tc.Gated)...)
		most := e.watchRegating()
		e.Kubelets.Script(func(_ *corev1.Pod, conduct *tc.Conduct) { conduct.Start, conduct.Stop = 2*time.Second, 2*time.Second })
		e.roll(settings, agent("2"))
		e.Configure(settings, agent("broken"))
		e.Eventually(e.metric(1, "dsreadiness_unready_open_nodes", "Rollout"))
		e.event("RolledBack")
		e.Eventually(e.has("agent", census{"agent:2": 2}))
		e.Eventually(func() error { return contains(e.cli("status"), "RolledBack") })
		e.Must(equal("most nodes gated", 0, most()))

		// A pod that fails by itself afterwards is another matter.
		e.Promises.Excuse("node-1")
		e.scripted(tc.NotReady, on("node-1"))
		e.held("node-1", "PodNotReady")
	})
}

func TestANodeThatCouldNotOpenAgainIsNotGated(t *testing.T) {
	e := withOtherTeam(t, plugin()).allowRegate()
	e.AddNode("node")
	e.Promises.Excuse("node")
	e.scripted(tc.NotReady, everyPod)
	e.roll("gate: {regate: {afterUnready: 1s}, rules: [{daemonSets: [gpu/plugin]}]}")
	e.Eventually(e.metric(1, "dsreadiness_unready_open_nodes", "WouldNotReopen"))
	e.Must(e.gated(false, "node")())

	// The node is shown as well when that DaemonSet is gone.
	e.deleteForeign("plugin", metav1.DeletePropagationBackground)
	e.Eventually(func() error { return contains(e.cli("status"), "WouldNotReopen  DaemonSetMissing") })
}

func TestRegatingNeedsTheChartsSwitch(t *testing.T) {
	e := beside(t)
	e.awaitNodePolicy()
	e.roll(regateSoon, agent("1"))
	e.openFleet(1)
	e.scripted(tc.NotReady, everyPod)
	e.event("RegateRefused", "allowRegate")
	e.Eventually(func() error {
		return errors.Join(e.metric(1, "dsreadiness_unready_open_nodes", "Refused")(), contains(e.cli("explain", "node-1"), "set allowRegate"))
	})
	e.allowRegate().held("node-1", "PodNotReady")

	// The switch allows that one taint, and nothing else.
	e.AddNode("other", tc.Tainted(dedicated))
	evicting := corev1.Taint{Key: tc.Gate.Key, Effect: corev1.TaintEffectNoExecute}
	for _, taints := range [][]corev1.Taint{{dedicated, evicting}, {tc.Gate}, {dedicated, tc.Gate, {Key: "more", Effect: corev1.TaintEffectNoSchedule}}} {
		e.Must(contains(fmt.Sprint(taints, e.tryTaints("other", taints...)), "the controller may"))
	}
}

func TestOpeningByHandSuspendsRegating(t *testing.T) {
	e := beside(t).allowRegate()
	e.roll(regateSoon, agent("1"))
	nodes := e.openFleet(4)
	e.scripted(tc.NotReady, everyPod)
	e.Eventually(e.metric(2, "dsreadiness_unready_open_nodes", "MaxNodes"))

	// Removing the taint with kubectl counts too.
	byKubectl := e.gatedNodes(nodes)[0]
	e.ChangeNode(byKubectl, tc.Untainted(tc.Gate.Key))
	e.Eventually(e.metric(1, "dsreadiness_unready_open_nodes", "OpenedByHand"))
	e.cli("gate", "open", "--all")
	e.restart()
	e.Eventually(e.metric(4, "dsreadiness_unready_open_nodes", "OpenedByHand"))
	e.Must(e.gated(false, nodes...)())

	e.Kubelets.Script(nil)
	e.Eventually(func() error {
		return tc.Want(!slices.ContainsFunc(e.CachedNodes(), func(n *corev1.Node) bool { return n.Annotations[names.RegateSuspended] != "" }), "a node is still marked")
	})
	e.scripted(tc.NotReady, everyPod)
	e.Eventually(e.metric(2, "dsreadiness_regated_nodes"))
}

func TestOpeningByHandAfterAReboot(t *testing.T) {
	e := beside(t).allowRegate()
	e.roll("gate: {regate: {afterReboot: true, afterUnready: 1s}}", agent("1"))
	e.openFleet(1)
	e.Reboot("node-1")
	e.held("node-1", "PodNotReported")
	e.cli("gate", "open", "node-1")
	spared := func(reason string) func() error {
		return func() error { return contains(e.cli("explain", "node-1"), "is open", reason, "a person opened it") }
	}
	e.Eventually(spared("PodNotReported"))
	e.scripted(tc.NotReady, everyPod)
	e.Eventually(spared("PodNotReady"))
}

func TestAFirstGateRemovedWithKubectlStaysOff(t *testing.T) {
	e := beside(t).allowRegate()
	e.scripted(tc.NotReady, everyPod)
	e.roll(regateSoon, agent("1"))
	e.Promises.Excuse("node")
	e.AddNode("node", tc.Gated)
	e.held("node", "PodNotReady")
	e.ChangeNode("node", tc.Untainted(tc.Gate.Key))
	e.Eventually(e.metric(1, "dsreadiness_unready_open_nodes", "OpenedByHand"))
}

func TestARebootIsGatedOnlyIfSomethingIsMissingNow(t *testing.T) {
	e := beside(t).allowRegate()
	const rule = "rules: [{nodes: pool=gpu, daemonSets: [agent]}]"
	e.roll("gate: {"+rule+"}", agent("1"))
	e.openFleet(1)
	most := e.watchRegating()
	bootIDIsCurrent := func() error {
		node := e.Node("node-1")
		return equal("the boot ID", node.Status.NodeInfo.BootID, node.Annotations[names.BootID])
	}
	e.Reboot("node-1")
	e.Eventually(bootIDIsCurrent)

	// The node waits for nothing, so it needs no gate while it starts.
	e.roll("gate: {regate: {afterReboot: true}, "+rule+"}", agent("1"))
	e.ChangeNode("node-1", tc.Tainted(corev1.Taint{Key: corev1.TaintNodeNotReady, Effect: corev1.TaintEffectNoSchedule}))
	e.Reboot("node-1")
	e.Eventually(bootIDIsCurrent)
	e.Must(equal("most nodes gated", 0, most()))
}

func TestReleaseOpensNoNodeThatWasGatedAgain(t *testing.T) {
	e := beside(t).allowRegate()
	e.roll(regateSoon, agent("1"))
	nodes := e.openFleet(2)
	e.scripted(tc.NotReady, everyPod)
	e.Eventually(e.gated(true, nodes...))

	e.Must(contains(e.cli("release"), "the gate is still on 2 nodes"))
	e.Consistently(2*time.Second, e.gated(true, nodes...))

	e.deletePod(e.podOn("agent", "node-2"))
	e.held("node-2", "PodMissing")
	e.Must(contains(e.cli("explain", "node-2"), "run `gate open`"))
	e.cli("gate", "open", "node-2")
	e.scripted(tc.Ready, everyPod)
	e.opens(nodes...)
	e.Eventually(e.has("agent", census{"agent:1": 2}))
}

func TestExplainWithNoLeaderAfterARelease(t *testing.T) {
	e := beside(t).allowRegate()
	e.run("--leader-elect=true")
	e.roll(regateSoon, agent("1"))
	nodes := e.openFleet(1)
	e.scripted(tc.NotReady, everyPod)
	e.Eventually(e.gated(true, nodes...))
	e.cli("release")
	e.Must(e.controller.Stop())

	e.Eventually(func() error { return contains(e.cli("explain", nodes[0]), "no controller holds the Lease") })
	explained := e.cli("explain", nodes[0], "-o", "json")
	e.Must(contains(explained, "PodNotReady"))
	e.Must(tc.Want(!strings.Contains(explained, `"cause"`), "the node is said to be opening:\n%s", explained))
}

func TestReleaseOfTheGateAlone(t *testing.T) {
	e := withOtherTeam(t, plugin(tc.ToleratesGate)).allowRegate()
	e.roll("gate: {regate: {afterUnready: 1s}, rules: [{daemonSets: [gpu/plugin]}]}")
	e.openFleet(1)
	e.scripted(tc.NotReady, everyPod)
	e.held("node-1", "PodNotReady")
	e.Must(contains(e.cli("release", "--open-gates"), "from 1 node", "uninstall the controller"))
	e.Eventually(e.metric(1, "dsreadiness_unready_open_nodes", "OpenedByHand"))
}

func TestANodeThatWasOnlyEverForcedOpenIsNotGated(t *testing.T) {
	e := beside(t).allowRegate()
	e.roll("gate: {regate: {afterUnready: 1s, afterReboot: true}, rules: [{conditions: [GPUHealthy=True]}]}", agent("1"))
	e.AddNode("node", tc.Gated)
	e.held("node", "ConditionMissing")
	e.Eventually(e.has("agent", census{"agent:1": 1}))
	e.cli("gate", "open", "node")
	e.Eventually(func() error { return equal("the suspension", "", e.Node("node").Annotations[names.RegateSuspended]) })

	e.scripted(tc.NotReady, everyPod)
	e.Reboot("node")
	e.Eventually(e.metric(1, "dsreadiness_unready_open_nodes", "WouldNotReopen"))
	e.Must(e.gated(false, "node")())
}

// With one, it could later be gated again for a check that it has never passed.
func TestANodeThatOpensWithoutPassingGetsNoBootID(t *testing.T) {
	const rules = "rules: [{conditions: [GPUHealthy=True]}]"
	for name, open := range map[string]func(*env){
		"a timeout": func(e *env) { e.Configure("gate: {onTimeout: remove, readinessTimeout: 1s, "+rules+"}", agent("1")) },
		"release":   func(e *env) { e.cli("release", "--open-gates") },
	} {
		t.Run(name, func(t *testing.T) {
			e := beside(t).allowRegate()
			e.roll("gate: {"+rules+"}", agent("1"))
			e.AddNode("node", tc.Gated)
			e.held("node", "ConditionMissing")
			open(e)
			e.opens("node")
			e.Must(equal("the boot in which it passed", "", e.Node("node").Annotations[names.BootID]))
		})
	}
}
