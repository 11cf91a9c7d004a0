package integration

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

func TestOneOfTwo(t *testing.T) {
	both(t, func(e *env) {
		e.scripted(tc.NotReady, image("csi:1"))
		e.roll("", agent("1", toleratesDedicated), csi("1"))
		e.AddNode("node", tc.Gated, tc.Tainted(dedicated))
		e.Eventually(e.has("agent", census{"agent:1": 1}))
		e.held("node", "UntoleratedTaint", "datadog/csi")

		e.Configure("", agent("1", toleratesDedicated), csi("1", toleratesDedicated))
		e.held("node", "PodNotReady", "datadog/csi")

		// The pod is Ready, and terminating.
		e.controller.Crash()
		e.Kubelets.Script(func(_ *corev1.Pod, conduct *tc.Conduct) { conduct.Stop = time.Hour })
		e.Eventually(e.has("csi", census{"csi:1": 1}))
		e.deletePod(e.podOn("csi", "node"))
		e.run()
		e.held("node", "PodTerminating")

		e.Kubelets.Script(nil)
		e.opens("node")
		e.Must(equal("taints", []corev1.Taint{dedicated}, e.Node("node").Spec.Taints))
		e.event("GateOpened", "node: ")
		e.Eventually(e.metric(1, "dsreadiness_gate_openings_total", "Ready"))
		e.Must(errors.Join(e.metric(1, "dsreadiness_gate_join_to_open_seconds")(), e.metric(1, "dsreadiness_gate_ready_to_open_seconds")()))
		e.Eventually(e.metric(0, "dsreadiness_gated_nodes"))
		e.quiet()
	})
}

func TestRecoveryFromACrashLoop(t *testing.T) {
	both(t, func(e *env) {
		e.scripted(tc.CrashLoops, image("agent:1"))
		e.roll("gate: {readinessTimeout: 1s}", agent("1"), csi("1"))
		e.AddNode("node", tc.Gated)
		e.held("node", "PodCrashLooping", "TimedOut", "CrashLoopBackOff")
		for i := range 3 {
			e.ChangeNode("node", tc.Labelled("sync", fmt.Sprint(i)))
		}
		e.Kubelets.Script(nil)
		e.opens("node")
		e.event("GateOpened")
		e.Must(errors.Join(equal("timeout events", 1, e.event("GateTimedOut", "PodCrashLooping")), e.metric(1, "dsreadiness_gate_timeouts_total")()))
	})
}

func TestRecoveryFromFailingCreation(t *testing.T) {
	both(t, func(e *env) {
		e.scripted(tc.NotReady, image("agent:1"))
		e.roll("gate: {schedulingTimeout: 2s}", agent("1"), csi("1"))
		lift := e.denyAgentPods()
		e.AddNode("node", tc.Gated)
		e.held("node", "PodRefused", "TimedOut", "the test says no")
		lift()
		e.held("node", "PodNotReady", "Starting")
		e.Kubelets.Script(nil)
		e.opens("node")
	})
}

func TestDriverNotRegistered(t *testing.T) {
	both(t, func(e *env) {
		e.roll("gate: {csiDrivers: [csi.example.com]}", agent("1"), csi("1"))
		e.AddNode("node", tc.Gated)
		e.held("node", "DriverNotRegistered")
		csiNodes := e.Client.StorageV1().CSINodes()
		registered, err := csiNodes.Create(e.Context, &storagev1.CSINode{
			ObjectMeta: metav1.ObjectMeta{Name: "node"}, Spec: storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: "other.example.com", NodeID: "node"}}},
		}, metav1.CreateOptions{})
		e.Must(err)
		e.Consistently(time.Second, e.gated(true, "node"))
		registered.Spec.Drivers = append(registered.Spec.Drivers, storagev1.CSINodeDriver{Name: "csi.example.com", NodeID: "node"})
		e.Must(tc.Err(csiNodes.Update(e.Context, registered, metav1.UpdateOptions{})))
		e.opens("node")
	})
}

func TestLateTaint(t *testing.T) {
	both(t, func(e *env) {
		e.AddNode("node")
		e.roll("", agent("1"), csi("1"))
		stays := e.unrestarted("agent", "csi")
		for _, value := range []string{"presence", "presence", "", "other"} {
			e.ChangeNode("node", tc.Tainted(corev1.Taint{Key: tc.Gate.Key, Value: value, Effect: corev1.TaintEffectNoSchedule}))
			e.opens("node")
		}
		e.Must(stays())
	})
}

func TestNodeGatedBeforeItsPodIsBound(t *testing.T) {
	e := beside(t)
	e.roll("", agent("1"))
	e.AddNode("node", cpu("10m"))
	builtins := e.podOn("agent", "node")
	e.ChangeNode("node", tc.Gated)
	e.held("node", "PodUnschedulable")
	e.ChangeNodeStatus("node", cpu("1"))
	e.opens("node")
	e.Must(equal("the pod", builtins.UID, e.podOn("agent", "node").UID))
}

func TestLostPatch(t *testing.T) {
	e := beside(t)
	// The proxy changes the node between the controller's read and each of its first writes.
	proxy, raced := e.Proxy(), 0
	proxy.Intercept(func(r *http.Request) tc.Fault {
		if r.Method == http.MethodPatch && strings.HasSuffix(r.URL.Path, "/nodes/node") && raced < 3 {
			raced++
			e.ChangeNode("node", tc.Tainted(corev1.Taint{Key: fmt.Sprint("example.com/raced-", raced), Effect: corev1.TaintEffectPreferNoSchedule}))
		}
		return tc.NoFault
	})
	e.run(proxy.Flag())
	e.roll("", agent("1"))
	e.AddNode("node", tc.Gated)
	e.opens("node")
	e.Must(equal("other taints", 3, len(e.Node("node").Spec.Taints)))
}

func (e *env) denyOpening(node string) (lift func()) {
	return e.deny("nodes", admissionv1.Update, "!has(object.spec.taints)", func() error {
		return tc.Err(e.Client.CoreV1().Nodes().Patch(e.Context, node, types.MergePatchType, []byte(`{"spec":{"taints":null}}`), metav1.PatchOptions{DryRun: dryRun}))
	})
}

func TestRefusedPatch(t *testing.T) {
	e := beside(t)
	e.AddNode("node", tc.Gated)
	lift := e.denyOpening("node")
	e.roll("", agent("1"))
	e.held("node", "RemovalRefused", "the test says no")
	e.Consistently(3*time.Second, func() error {
		patches := strings.Count(fmt.Sprint(e.Writes(names.Program)), "PATCH /api/v1/nodes/node")
		return tc.Want(patches < 20, "%d patches is no back-off", patches)
	})
	lift()
	e.opens("node")
	e.Must(equal("refusal events", 1, e.event("GateRemovalRefused", "the test says no")))
}

func TestDaemonSetRequiredLater(t *testing.T) {
	both(t, func(e *env) {
		const settings = "gate: {schedulingTimeout: 6s, onTimeout: remove}"
		e.scripted(tc.NotReady, image("agent:1"))
		e.roll("", agent("1"))
		e.AddNode("node", tc.Gated)
		e.held("node", "PodNotReady")
		e.Configure(settings, agent("1"))
		e.Consistently(7*time.Second, e.gated(true, "node"))

		// This one never gets a pod there, and its clock starts only now, restart or not.
		e.Promises.Excuse("node")
		required := time.Now()
		e.Configure(settings, agent("1"), csi("1", selecting("absent", "label")))
		e.event("InputAccepted", "datadog/csi")
		e.restart()
		e.opens("node")
		e.Must(tc.Want(time.Since(required) >= 6*time.Second, "the node timed out after %s", time.Since(required)))
		e.event("GateOpened", "timed out")
		e.Eventually(e.metric(1, "dsreadiness_gate_openings_total", "Timeout"))
	})
}

func TestRestartNeverShortensTheClockOfALateTaint(t *testing.T) {
	e := beside(t)
	const settings = "gate: {schedulingTimeout: 4s, onTimeout: remove}"
	e.Promises.Excuse("node")
	e.AddNode("node")
	e.roll(settings, agent("1", selecting("absent", "label")))
	e.quiet()
	e.controller.Crash()
	e.Consistently(2*time.Second, e.gated(false, "node"))
	gated := time.Now()
	e.ChangeNode("node", tc.Gated)
	e.run()
	e.opens("node")
	e.Must(tc.Want(time.Since(gated) >= 4*time.Second, "the node timed out after %s", time.Since(gated)))
}

func TestNewMachineOldName(t *testing.T) {
	both(t, func(e *env) {
		e.AddNode("node")
		e.roll("", agent("1"), csi("1"))
		e.quiet()
		e.Promises.Excuse("node")
		old := map[types.UID]bool{e.podOn("agent", "node").UID: true, e.podOn("csi", "node").UID: true}
		e.scripted(tc.NotReady, func(pod *corev1.Pod) bool { return !old[pod.UID] })
		e.controller.Crash()
		e.Must(e.Client.CoreV1().Nodes().Delete(e.Context, "node", metav1.DeleteOptions{}))
		e.AddNode("node", tc.Gated)
		e.run()
		e.Eventually(func() error {
			return tc.Want(!old[e.podOn("agent", "node").UID] && !old[e.podOn("csi", "node").UID], "an old pod is still there")
		})
		e.held("node", "PodNotReady")
		e.Kubelets.Script(nil)
		e.opens("node")
	})
}

func TestMixedFleet(t *testing.T) {
	both(t, func(e *env) {
		linux, windows := agent("1", selecting(corev1.LabelOSStable, "linux")), csi("1", selecting(corev1.LabelOSStable, "windows"))
		e.scripted(tc.NotReady, on("windows"))
		e.roll("", linux, windows)
		e.AddNode("linux", tc.Gated)
		e.AddNode("windows", tc.Gated, tc.Labelled(corev1.LabelOSStable, "windows"))
		e.held("linux", "NodeIneligible", "ifIneligible: skip")

		e.Configure("gate: {ifIneligible: skip}", linux, windows)
		e.opens("linux")
		e.held("windows", "PodNotReady")
		e.Kubelets.Script(nil)
		e.opens("windows")
	})
}

func TestRequireNamesWhatTheGateWaitsFor(t *testing.T) {
	e := beside(t)
	e.awaitNodePolicy()
	e.roll("gate: {require: [agent], taint: 'example.com/starting:NoSchedule'}", agent("1"), csi("broken"))
	e.AddNode("node", tc.Tainted(corev1.Taint{Key: "example.com/starting", Effect: corev1.TaintEffectNoSchedule}))
	// The installed policy knows only the default key, and says so.
	e.event("GateRemovalRefused", "gateKeys")
	e.Must(e.Client.AdmissionregistrationV1().ValidatingAdmissionPolicyBindings().DeleteCollection(e.Context, metav1.DeleteOptions{}, metav1.ListOptions{}))
	e.Eventually(func() error { return equal("taints", nil, e.Node("node").Spec.Taints) })
}

func TestDryRunChangesNoTaint(t *testing.T) {
	e := beside(t)
	e.roll("gate: {dryRun: true}", agent("1"))
	e.AddNode("node", tc.Gated)
	e.held("node", "DryRun")
	e.event("GateWouldOpen")
	e.quiet()
	e.Must(e.gated(true, "node")())
	e.Configure("", agent("1"))
	e.opens("node")
}

func TestChangingPlacementRestartsNothing(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 2)
		e.roll("", agent("1"))
		for i, placement := range []string{"builtin", "controller", "builtin"} {
			stays := e.unrestarted("agent")
			e.roll("gate: {placement: "+placement+"}", agent("1"))
			e.Eventually(func() error {
				return equal("stored tolerations", placement == "builtin", len(e.stored("agent").Spec.Template.Spec.Tolerations) == 1)
			})
			e.Eventually(e.status(all(int32(2 + i))))
			e.Must(stays())
			e.AddNode(fmt.Sprint("gated-", i), tc.Gated)
			e.opens(fmt.Sprint("gated-", i))
		}
		e.quiet()
		e.Must(equal("pods deleted", 0, e.Promises.Tally("agent").Deleted))
	})
}

func TestNoExecuteGate(t *testing.T) {
	e := beside(t)
	evicting := corev1.Taint{Key: tc.Gate.Key, Value: tc.Gate.Value, Effect: corev1.TaintEffectNoExecute}
	e.roll("", agent("1"))
	e.AddNode("node", tc.Tainted(evicting))
	e.held("node", "GateEvicts", "placement: builtin")
	e.Must(equal("pods created", 0, e.Promises.Tally("agent").Created))

	e.Configure("gate: {taint: '"+evicting.ToString()+"'}", agent("1"))
	e.event("InputRefused", "placement: builtin")
	e.Configure("gate: {placement: builtin, taint: '"+evicting.ToString()+"'}", agent("1"))
	e.opens("node")
}

func TestTemplateThatToleratesEverythingIsLeftToTheBuiltin(t *testing.T) {
	e := beside(t)
	e.roll("", agent("1", toleratesEveryTaint))
	e.opens(e.AddNodes("node", 5, tc.Gated)...)
	e.Must(equal("pods created in all, and by us", []int{5, 0}, []int{e.Promises.Tally("agent").Created, e.podCreations()}))
}
