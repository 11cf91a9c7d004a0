package integration

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

// otherTeam is the namespace of the DaemonSets that are not ours.
const otherTeam = "gpu"

const waitForPlugin = "gate: {rules: [{daemonSets: [gpu/plugin]}]}"

var gpuPool = tc.Labelled("pool", "gpu")

func plugin(edits ...tc.Edit) *appsv1.DaemonSet { return tc.DaemonSet("plugin", "plugin:1", edits...) }

// withOtherTeam starts a cluster with a namespace that the controller may read.
func withOtherTeam(t *testing.T, daemonSets ...*appsv1.DaemonSet) *env {
	e := beside(t)
	e.AddNamespace(otherTeam)
	e.GrantRead(otherTeam)
	for _, ds := range daemonSets {
		e.AddForeign(otherTeam, ds)
	}
	return e
}

func (e *env) deleteForeign(name string, policy metav1.DeletionPropagation) {
	e.T.Helper()
	daemonSets := e.Client.AppsV1().DaemonSets(otherTeam)
	e.Must(daemonSets.Delete(e.Context, name, metav1.DeleteOptions{PropagationPolicy: &policy}))
	e.Eventually(func() error {
		return tc.Want(tc.Err(daemonSets.Get(e.Context, name, metav1.GetOptions{})) != nil, "it is still there")
	})
}

func (e *env) writesMatching(part string) []string {
	return slices.DeleteFunc(e.Writes(names.Program), func(write string) bool { return !strings.Contains(write, part) })
}

func condition(kind corev1.NodeConditionType, status corev1.ConditionStatus) tc.NodeOption {
	return func(node *corev1.Node) {
		node.Status.Conditions = append(slices.DeleteFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == kind }), corev1.NodeCondition{Type: kind, Status: status})
	}
}

func gpus(amount string) tc.NodeOption {
	return func(node *corev1.Node) {
		node.Status.Capacity["nvidia.com/gpu"], node.Status.Allocatable["nvidia.com/gpu"] = resource.MustParse(amount), resource.MustParse(amount)
	}
}

func TestEachPoolWaitsForItsOwn(t *testing.T) {
	e := withOtherTeam(t, plugin(tc.ToleratesGate, selecting("gpu.present", "true")))
	e.scripted(tc.NotReady, image("plugin:1"))
	e.roll(`
gate:
  rules:
    - daemonSets: [agent]
    - nodes: pool=gpu
      daemonSets: [gpu/plugin]
      csiDrivers: [fsx.example.com]
      conditions: [GPUHealthy=True, KernelDeadlock!=True]
      resources: [nvidia.com/gpu]
    - nodes: kubernetes.io/os=windows
      daemonSets: [csi]
`, agent("1", selecting(corev1.LabelOSStable, "linux")), csi("1", selecting(corev1.LabelOSStable, "windows")))
	e.AddNode("gpu", tc.Gated, gpuPool)
	e.AddNode("general", tc.Gated)
	e.AddNode("windows", tc.Gated, tc.Labelled(corev1.LabelOSStable, "windows"))
	e.opens("general", "windows")

	e.held("gpu", "NodeIneligible", "WaitingForPods", "may get its labels later")
	e.ChangeNode("gpu", tc.Labelled("gpu.present", "true"))
	e.held("gpu", "PodNotReady", "DaemonSet gpu/plugin")
	e.Kubelets.Script(nil)
	e.held("gpu", "DriverNotRegistered", "fsx.example.com")
	e.Must(tc.Err(e.Client.StorageV1().CSINodes().Create(e.Context, &storagev1.CSINode{
		ObjectMeta: metav1.ObjectMeta{Name: "gpu"}, Spec: storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: "fsx.example.com", NodeID: "gpu"}}},
	}, metav1.CreateOptions{})))
	e.held("gpu", "ConditionMissing", "GPUHealthy", "program which reports this condition")
	e.ChangeNodeStatus("gpu", condition("KernelDeadlock", corev1.ConditionTrue))
	e.ChangeNodeStatus("gpu", condition("GPUHealthy", corev1.ConditionTrue))
	e.held("gpu", "ConditionNotMet", "KernelDeadlock!=True")
	e.ChangeNodeStatus("gpu", gpus("0"))
	e.ChangeNodeStatus("gpu", condition("KernelDeadlock", corev1.ConditionFalse))
	e.held("gpu", "ResourceMissing", "device plugin")
	e.ChangeNodeStatus("gpu", gpus("4"))
	e.opens("gpu")
	e.quiet()
	e.Must(equal("writes to the other team's namespace", nil, e.writesMatching("/namespaces/gpu/")))
}

func TestAnyOf(t *testing.T) {
	both(t, func(e *env) {
		small, large := agent("1", selecting("size", "small")), tc.DaemonSet("agent-large", "agent:large", selecting("size", "large"))
		e.scripted(tc.NotReady, image("agent:large"))
		e.roll("gate: {rules: [{nodes: pool=gpu, anyOf: [agent, agent-large]}]}", small, large)
		e.AddNode("small", tc.Gated, gpuPool, tc.Labelled("size", "small"))
		e.AddNode("unsized", tc.Gated, gpuPool)
		e.AddNode("other-pool", tc.Gated)
		e.opens("small", "other-pool")
		e.held("unsized", "NoneSelectsNode", "Any of datadog/agent, datadog/agent-large")
		e.ChangeNode("unsized", tc.Labelled("size", "large"))
		e.held("unsized", "PodNotReady", "datadog/agent-large: pod")
		e.Kubelets.Script(nil)
		e.opens("unsized")
	})
}

func TestTheGateAlone(t *testing.T) {
	e := withOtherTeam(t, plugin(tc.ToleratesGate))
	e.scripted(tc.NotReady, on("new"))
	e.AddNode("old")
	e.Eventually(e.has("plugin", census{"plugin:1": 1}))
	stays, settings := e.unrestarted("plugin"), e.file("config.yaml", []byte(waitForPlugin))
	e.Must(contains(e.cli("plan", "-f", settings), "no DaemonSet would change"))
	e.Apply("kubectl", []byte(e.cli("import", "-n", tc.Namespace, "-f", settings)))

	// Only that DaemonSet's pods are asked for.
	proxy := e.Proxy()
	var podRequests []string
	proxy.Intercept(func(r *http.Request) tc.Fault {
		if strings.HasSuffix(r.URL.Path, "/pods") {
			podRequests = append(podRequests, r.URL.Path+" "+r.URL.Query().Get("labelSelector"))
		}
		return tc.NoFault
	})
	e.run(proxy.Flag())
	e.rolledOut()
	e.Must(stays())
	e.AddNode("new", tc.Gated)
	e.held("new", "PodNotReady", "gpu/plugin")
	e.restart()
	e.held("new", "PodNotReady", "gpu/plugin")
	e.Kubelets.Script(nil)
	e.opens("new")
	e.quiet()
	proxy.Intercept(nil)
	e.Must(errors.Join(
		equal("requests for pods", []string{"/api/v1/namespaces/gpu/pods app=plugin"}, slices.Compact(podRequests)),
		equal("writes of pods and DaemonSets", nil, append(e.writesMatching("/pods"), e.writesMatching("/daemonsets")...)),
		contains(e.cli("status"), "Gated: 0 of 2 nodes")))
	e.fails("holds only the gate's rules", "rollout", "pause")

	// The next step is to move a DaemonSet in, and the way back is to release it.
	e.roll(waitForPlugin, agent("1"))
	e.Configure(waitForPlugin)
	e.event("InputRefused", "run `ds-readiness-controller release` first")
	e.cli("release")
	e.rolledOutSoon()
	e.opens(e.AddNodes("later", 1, tc.Gated)...)
}

// rolledOutSoon waits until input that is refused now is accepted.
func (e *env) rolledOutSoon() {
	e.T.Helper()
	e.Eventually(e.metric(1, "dsreadiness_input_accepted"))
	e.rolledOut()
}

func TestReturningToTheGateAlone(t *testing.T) {
	e := beside(t)
	e.roll("", agent("1"))
	e.openFleet(2)
	stays := e.unrestarted("agent")

	e.roll("gate: {placement: builtin}", agent("1"))
	e.Must(contains(e.cli("release"), "unless you keep the controller for the gate alone"))
	e.roll("gate: {rules: [{daemonSets: [" + tc.Namespace + "/agent]}]}")
	e.Consistently(2*time.Second, stays)
	e.Must(equal("the strategy", appsv1.RollingUpdateDaemonSetStrategyType, e.stored("agent").Spec.UpdateStrategy.Type))

	e.scripted(tc.NotReady, on("new"))
	e.AddNode("new", tc.Gated)
	e.held("new", "PodNotReady")
	e.Kubelets.Script(nil)
	e.opens("new")
}

func TestAnotherTeamsDaemonSetIsMissingOrDoesNotTolerateTheGate(t *testing.T) {
	e := withOtherTeam(t)
	e.roll(waitForPlugin, agent("1"))
	settings := e.file("config.yaml", []byte(waitForPlugin))
	e.AddNode("node", tc.Gated)
	e.AddNode("booting", tc.Gated, tc.Booting)
	e.held("node", "DaemonSetMissing", "install it")
	e.Must(contains(e.cli("plan", "-f", settings), "gpu/plugin does not exist"))

	e.AddForeign(otherTeam, plugin())
	e.held("node", "GateNotTolerated", "Blocked", "tolerateGate")
	e.held("booting", "GateNotTolerated")
	e.event("GateBlocked", "node: GateNotTolerated: DaemonSet gpu/plugin", "booting: GateNotTolerated")
	e.Must(contains(e.cli("plan", "-f", settings), "gpu/plugin does not tolerate the gate"))

	// It comes back with another selector.
	e.deleteForeign("plugin", metav1.DeletePropagationBackground)
	e.AddForeign(otherTeam, plugin(tc.ToleratesGate, func(ds *appsv1.DaemonSet) {
		ds.Spec.Selector.MatchLabels, ds.Spec.Template.Labels = map[string]string{"name": "plugin"}, map[string]string{"name": "plugin"}
	}))
	e.opens("node")
}

func TestOnlyPodsThatTheDaemonSetOwnsCount(t *testing.T) {
	e := withOtherTeam(t, plugin(tc.ToleratesGate))
	e.scripted(tc.NotReady, func(pod *corev1.Pod) bool { return pod.Name != "lookalike" })
	e.AddNode("node", tc.Gated)
	// When a node joins, the built-in controller goes by the owner's name, and would take the lookalike for its pod.
	e.Eventually(e.has("plugin", census{"plugin:1 unready": 1}))
	lookalike := barePod("lookalike", plugin().Spec.Template, "node")
	lookalike.OwnerReferences = []metav1.OwnerReference{{APIVersion: "example.com/v1", Kind: "DaemonSet", Name: "plugin", UID: "another", Controller: new(true)}}
	e.Must(tc.Err(e.Client.CoreV1().Pods(otherTeam).Create(e.Context, lookalike, metav1.CreateOptions{})))
	e.Eventually(e.has("plugin", census{"plugin:1": 1, "plugin:1 unready": 1}))
	e.roll(waitForPlugin)
	e.held("node", "PodNotReady")
}

func TestAnotherTeamsSurge(t *testing.T) {
	e := withOtherTeam(t, plugin(tc.ToleratesGate, tc.MaxSurge("1")))
	e.AddNode("node", tc.Gated)
	e.Eventually(e.has("plugin", census{"plugin:1": 1}))
	old := e.podOn("plugin", "node")
	e.Kubelets.Script(func(pod *corev1.Pod, conduct *tc.Conduct) {
		if conduct.Stop = time.Hour; pod.UID != old.UID {
			conduct.Fate = tc.NotReady
		}
	})
	next := plugin(tc.ToleratesGate, tc.MaxSurge("1"))
	next.Spec.Template.Spec.Containers[0].Image = "plugin:2"
	e.Must(tc.Err(e.Client.AppsV1().DaemonSets(otherTeam).Patch(e.Context, "plugin", types.MergePatchType,
		fmt.Appendf(nil, `{"spec":{"template":%s}}`, patch.JSON(next.Spec.Template)), metav1.PatchOptions{})))
	e.Eventually(e.has("plugin", census{"plugin:1": 1, "plugin:2 unready": 1}))
	e.deletePod(old)

	e.roll(waitForPlugin)
	e.held("node", "PodNotReady")
	e.Kubelets.Script(func(_ *corev1.Pod, conduct *tc.Conduct) { conduct.Stop = time.Hour })
	e.opens("node")
}

func TestAnotherTeamsPodFromAnEarlierMachine(t *testing.T) {
	e := withOtherTeam(t, plugin(tc.ToleratesGate))
	e.AddNode("node")
	e.Eventually(e.has("plugin", census{"plugin:1": 1}))
	e.roll(waitForPlugin)
	e.quiet()
	e.Must(e.Client.CoreV1().Nodes().Delete(e.Context, "node", metav1.DeleteOptions{}))
	e.AddNode("node", tc.Gated)
	e.held("node", "PodStale")

	// Nobody replaces that pod: the new kubelet starts it.
	e.Consistently(time.Second, e.gated(true, "node"))
	e.scripted(tc.NotReady, on("node"))
	e.held("node", "PodNotReady")
	e.Kubelets.Script(nil)
	e.opens("node")
}

func TestTheLongestTimeoutThatMatchesApplies(t *testing.T) {
	e := beside(t)
	e.Promises.Excuse("general", "gpu")
	e.scripted(tc.NotReady, image("agent:1"))
	e.roll("gate: {onTimeout: remove, readinessTimeout: 1s, rules: [{nodes: pool=gpu, readinessTimeout: 1h}, {nodes: pool, readinessTimeout: 1s}]}", agent("1"))
	e.AddNode("gpu", tc.Gated, gpuPool)
	e.AddNode("general", tc.Gated)
	e.opens("general")
	e.held("gpu", "PodNotReady", "Starting", "It times out in 59m")
}

func TestBadOrLostRulesKeepTheLastOnes(t *testing.T) {
	e := withOtherTeam(t)
	e.roll(waitForPlugin, agent("1"))
	e.AddNode("node", tc.Gated)
	e.held("node", "DaemonSetMissing")

	e.Promises.Excuse("node")
	e.Configure("gate:\n  rules:\n    - nodes: pool=gpu\n      conditions: [GPUHealthy]\n", agent("1"))
	e.event("InputRefused", "config.yaml, line 4, gate.rules[0].conditions[0]", "write TYPE=STATUS")
	e.Configure("", agent("1"))
	e.event("InputRefused", "no longer sets gate.rules", "rules: []")
	e.restart()
	e.held("node", "DaemonSetMissing", "the ConfigMap is refused")
	e.Configure("gate: {rules: []}", agent("1"))
	e.opens("node")
}
