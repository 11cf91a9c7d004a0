package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
)

func TestGateOpen(t *testing.T) {
	e := beside(t)
	e.roll("", agent("1"))
	e.controller.Crash()
	e.Promises.Excuse("named", "gpu", "rest")
	e.AddNode("named", tc.Gated, tc.Tainted(dedicated))
	e.AddNode("gpu", tc.Gated, gpuPool)
	e.AddNode("rest", tc.Gated)

	e.fails("exactly one way", "gate", "open")
	e.fails("exactly one way", "gate", "open", "named", "--all")
	e.AddNode("ungated")
	e.fails("key was guessed", "gate", "open", "ungated", "-n", "default")
	e.fails("no node matches", "gate", "open", "-l", "pool=typo")
	e.fails(`node "typo" does not exist`, "gate", "open", "typo", "named")
	e.Must(errors.Join(equal("taints", []corev1.Taint{dedicated}, e.Node("named").Spec.Taints), e.gated(true, "gpu", "rest")()))
	e.Must(errors.Join(contains(e.cli("gate", "open", "-l", "pool=gpu"), "from 1 node: gpu"), e.gated(true, "rest")()))
	e.Must(errors.Join(contains(e.cli("gate", "open", "--all", "-o", "json"), `"rest"`, `"alreadyOpen": 3`), e.gated(false, "named", "gpu", "rest")()))
	e.Must(equal("events", 3, e.event("GateOpened", "named: Removed the gate: by `gate open`, as user admin")))
	e.Must(equal("the DaemonSet's owner", tc.Namespace+"/"+names.Program, e.stored("agent").Annotations[names.Owner]))
}

func TestGateBypass(t *testing.T) {
	e := beside(t).allowRegate()
	e.scripted(tc.NotReady, everyPod)
	e.roll(regateSoon, agent("1"))
	e.Promises.Excuse("stuck", "joins", "after-restart", "in-time")
	e.AddNode("stuck", tc.Gated)
	e.held("stuck", "PodNotReady")
	history := e.cli("rollout", "history", "-o", "json")

	e.fails("--for 30m", "gate", "bypass")
	e.Must(errors.Join(contains(e.cli("gate", "bypass", "--for", "1h"), "from 1 node: stuck"), e.gated(false, "stuck")()))
	e.event("GateBypassed", "for 60m, as user admin")
	e.AddNode("joins", tc.Gated)
	e.opens("joins")
	e.event("GateOpened", "joins: Removed the gate: the gate is bypassed")
	e.restart()
	e.AddNode("after-restart", tc.Gated)
	e.opens("after-restart")
	left, err := e.controller.Metric("dsreadiness_gate_bypass_seconds")
	e.Must(errors.Join(err, tc.Want(left > 3000, "%v s are left", left), contains(e.cli("status"), "The gate is bypassed until"), contains(e.cli("status", "-o", "json"), "bypassUntil")))

	e.Must(contains(e.cli("gate", "bypass", "--for", "0"), "has ended"))
	e.Eventually(e.metric(0, "dsreadiness_gate_bypass_seconds"))
	e.AddNode("in-time", tc.Gated)
	e.held("in-time", "PodNotReady")

	// This one ends by itself.
	e.cli("gate", "bypass", "--for", "2s")
	e.opens("in-time")
	e.Eventually(func() error { return tc.Want(!strings.Contains(e.cli("status"), "bypassed until"), "the bypass lasts") })
	e.Must(e.metric(0, "dsreadiness_gate_bypass_seconds")())
	e.AddNode("too-late", tc.Gated)
	e.held("too-late", "PodNotReady")
	e.Eventually(e.metric(4, "dsreadiness_unready_open_nodes", "OpenedByHand"))
	e.Must(equal("history", history, e.cli("rollout", "history", "-o", "json")))
}

func TestSettingsLost(t *testing.T) {
	e := beside(t)
	own := corev1.Taint{Key: "example.com/starting", Effect: corev1.TaintEffectNoSchedule}
	e.scripted(tc.NotReady, everyPod)
	e.roll("gate: {taint: '"+own.ToString()+"'}", agent("1"))
	e.AddNode("node", tc.Tainted(own))
	e.Eventually(func() error { return contains(e.cli("explain", "node"), "PodNotReady") })

	files := tc.Files("", agent("1"))
	delete(files, "config.yaml")
	e.ConfigureFiles(files)
	e.event("InputRefused", "no longer sets gate.taint", own.Key)
	e.Must(contains(e.cli("status"), "the ConfigMap is refused", "Gated: 1 of 1"))
	e.fails("no longer sets gate.taint", "plan", "-f", e.file("config.yaml", nil))

	// A change that is meant is accepted, and the nodes that it leaves behind are shown.
	e.roll("gate: {taint: '"+tc.Gate.ToString()+"'}", agent("1"))
	e.event("GateKeyChanged", own.Key)
	e.roll("gate: {taint: 'example.com/third:NoSchedule'}", agent("1"))
	e.Must(errors.Join(e.metric(1, "dsreadiness_stranded_nodes")(), contains(e.cli("status"), "former taint example.com/starting is on 1 node"),
		contains(e.cli("explain", "node"), "former taint")))
}

func inNamespace(namespace string) tc.Edit {
	return func(ds *appsv1.DaemonSet) { ds.Namespace = namespace }
}

// asViewer returns the flag for a user who may read nodes and the two ConfigMaps, and nothing else.
func (e *env) asViewer() string {
	e.Apply("test", fmt.Appendf(nil, `
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: viewer}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [%[1]s, %[1]s-state], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: viewer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: viewer}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: viewer}]
`, names.Program))
	e.Eventually(func() error { return tc.Err(e.try("status", "--as=viewer")) })
	return "--as=viewer"
}

// agree waits until status, explain and the metrics give a node one phase and reason, for each of the users.
func (e *env) agree(node, phase, reason string, users ...string) {
	e.T.Helper()
	type verdict struct{ Node, Phase, Reason string }
	want := verdict{node, phase, reason}
	e.Eventually(func() error {
		errs := []error{e.metric(1, "dsreadiness_gated_nodes", reason)(), e.metric(1, "dsreadiness_gated_nodes_by_phase", phase)()}
		for _, user := range users {
			var explained verdict
			var overview struct{ Gated []verdict }
			e.Must(errors.Join(json.Unmarshal([]byte(e.cli("explain", node, user, "-o", "json")), &explained), json.Unmarshal([]byte(e.cli("status", user, "-o", "json")), &overview)))
			errs = append(errs, equal("explain "+user, want, explained), equal("status "+user, []verdict{want}, overview.Gated))
		}
		return errors.Join(errs...)
	})
}

func TestTwoOpinions(t *testing.T) {
	t.Parallel()
	t.Run("ours", func(t *testing.T) {
		e := beside(t)
		e.AddNamespace(otherTeam)
		e.AddForeign(otherTeam, plugin(tc.ToleratesGate))
		e.AddNode("node", tc.Gated)
		e.Eventually(e.has("plugin", census{"plugin:1": 1}))
		e.Configure("", plugin(tc.ToleratesGate, inNamespace(otherTeam)))
		e.run()
		e.event("GateBlocked", "node: DaemonSetUnknown", "no permission to list and watch")
		e.agree("node", "Blocked", "DaemonSetUnknown", "--as=", e.asViewer())
	})
	t.Run("another team's", func(t *testing.T) {
		e := beside(t)
		e.AddNamespace(otherTeam)
		e.AddForeign(otherTeam, plugin(tc.ToleratesGate))
		e.roll(waitForPlugin, agent("1"))
		e.AddNode("node", tc.Gated)
		viewer := e.asViewer()
		e.agree("node", "Blocked", "DaemonSetUnknown", "--as=", viewer)
		e.event("GateBlocked", "node: DaemonSetUnknown")
		e.Must(errors.Join(e.metric(1, "dsreadiness_gate_unreadable_daemonsets")(), contains(e.cli("status"), "readNamespaces")))

		// Now the controller sees more than the viewer does.
		e.scripted(tc.CrashLoops, image("plugin:1"))
		e.Eventually(e.has("plugin", census{"plugin:1 unready": 1}))
		e.GrantRead(otherTeam)
		e.agree("node", "CrashLooping", "PodCrashLooping", "--as=", viewer)
	})
}

func TestExplainWithNoLeader(t *testing.T) {
	e := beside(t)
	e.scripted(tc.NotReady, everyPod)
	e.run("--leader-elect=true")
	e.roll("", agent("1"))
	e.AddNode("node", tc.Gated)
	e.held("node", "PodNotReady")
	e.Must(e.controller.Stop())
	e.Kubelets.Script(nil)
	e.Eventually(func() error { return contains(e.cli("explain", "node"), "no controller holds the Lease", "Opening") })
}

func TestNamespaceGone(t *testing.T) {
	e := beside(t)
	e.AddNamespace("storage")
	e.Apply("test", fmt.Appendf(nil, `
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: controller, namespace: storage}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: %s, namespace: %s}]
`, names.Program, tc.Namespace))
	e.roll("", agent("1"), csi("1", inNamespace("storage")))
	e.Must(e.Client.RbacV1().RoleBindings("storage").Delete(e.Context, "controller", metav1.DeleteOptions{}))
	e.restart()
	e.event("DaemonSetBlocked", "storage/csi")

	e.roll("gate: {require: [agent]}", agent("1"))
	e.event("Forgotten", "storage/csi", "stays OnDelete")
	e.Eventually(e.metric(0, "dsreadiness_daemonset_blocked"))
	e.opens(e.AddNodes("node", 1, tc.Gated)...)
	e.quiet()
}

func TestEmergencyEdit(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 3)
	e.roll("", agent("1"))
	e.scripted(tc.NotReady, image("agent:2"))
	e.Configure("rollout: {canaryNodes: 0}", agent("2"))
	e.Eventually(e.has("agent", census{"agent:1": 2, "agent:2 unready": 1}))

	e.BreakDaemonSetWebhook()
	tried := e.writesMatching("dryRun")
	e.Configure("rollout: {canaryNodes: 0, paused: true}", agent("2"))
	e.condition(daemon.RolledOut, "False Paused")
	e.Kubelets.Script(nil)
	e.Eventually(e.has("agent", census{"agent:1": 2, "agent:2": 1}))
	e.Consistently(2*time.Second, e.has("agent", census{"agent:1": 2, "agent:2": 1}))
	e.Must(equal("dry runs", tried, e.writesMatching("dryRun")))
}
