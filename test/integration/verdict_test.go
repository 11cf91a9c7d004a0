package integration

// These tests have the verdicts that depend on a real scheduler, quota, webhook or garbage
// collector, and on the subcommands. The scripts of the simulation have the others.

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
)

const quickly = "rollout: {progressDeadline: 8s}"

func cpus(amount string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceCPU: resource.MustParse(amount)}
}

func requesting(amount string) tc.Edit {
	return podSpec(func(spec *corev1.PodSpec) { spec.Containers[0].Resources.Requests = cpus(amount) })
}

// badDisk lets no pod start on a node, and leaves the one that runs there alone.
func (e *env) badDisk(node string) {
	running := e.podOn("agent", node).UID
	e.scripted(tc.CrashLoops, func(pod *corev1.Pod) bool { return on(node)(pod) && pod.UID != running })
}

func TestBadDisk(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 20)
		e.roll(quickly, agent("1", tc.MaxUnavailable("25%")))
		e.badDisk("node-7")
		e.roll(quickly, agent("2", tc.MaxUnavailable("25%")))
		e.Eventually(e.has("agent", census{"agent:2": 19, "agent:2 unready": 1}))
		e.condition(daemon.NodesSkipped, "True BadNode", "node-7")
		e.Must(e.metric(1, "dsreadiness_rollout_findings_total", "BadNode")())
		e.quiet()
	})
}

func TestBadFirstNode(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 12)
	e.roll(quickly, agent("1", tc.MaxUnavailable("25%")))
	e.badDisk("node-1")
	for _, tag := range []string{"2", "3", "4"} {
		e.roll(quickly, agent(tag, tc.MaxUnavailable("25%")))
		e.Eventually(e.has("agent", census{"agent:" + tag: 11, "agent:" + tag + " unready": 1}))
	}
}

func TestFullNodeIsRestored(t *testing.T) {
	both(t, func(e *env) {
		const settings = "rollout: {progressDeadline: 1h}"
		e.AddNodes("node", 12)
		workload := tc.DaemonSet("workload", "workload:1", requesting("7400m"))
		e.createPod(barePod("workload", workload.Spec.Template, "node-5"))
		e.roll(settings, agent("1", requesting("500m"), tc.MaxUnavailable("25%")))
		e.roll(settings, agent("2", requesting("700m"), tc.MaxUnavailable("25%")))
		e.Eventually(e.has("agent", census{"agent:1": 1, "agent:2": 11}))
		e.condition(daemon.NodesSkipped, "True NoRoom", "node-5", "keeps revision", "Insufficient cpu")
		e.event("NodeRestored", "node-5")
		e.event("RolloutComplete", "an earlier revision stays on 1 node: node-5")
		e.Must(e.metric(1, "dsreadiness_rollout_kept_nodes", "NoRoom")())

		// The pod itself says why, so a restart of ours does not restart it.
		stays := e.unrestarted("agent")
		e.restart()
		e.quiet()
		var overview struct {
			Rollouts []struct {
				Kept []struct{ Node, Reason string }
			}
		}
		e.Must(errors.Join(stays(), json.Unmarshal([]byte(e.cli("status", "-o", "json")), &overview)))
		e.Must(equal("kept", []struct{ Node, Reason string }{{"node-5", "NoRoom"}}, overview.Rollouts[0].Kept))

		e.deletePod(&e.pods("workload")[0])
		e.Eventually(e.has("workload", census{}))
		e.cli("rollout", "retry", "agent")
		e.Eventually(e.has("agent", census{"agent:2": 12}))
	})
}

func TestFitsNowhere(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 4)
	e.roll(quickly, agent("1"))
	stays := e.unrestarted("agent")
	e.Configure("rollout: {progressDeadline: 3s, canaryNodes: 0}", agent("2", requesting("9")))
	e.condition(daemon.RolledOut, "False Stalled", "NodeTooSmall", "allocatable")
	e.Must(stays())
}

func TestPassingRefusal(t *testing.T) {
	e := beside(t)
	// The refusals begin with the first pod after the canary.
	until := sync.OnceValue(func() time.Time { return time.Now().Add(3 * time.Second) })
	var asked, refusals atomic.Int32
	e.Webhook(func(pod *corev1.Pod) bool {
		refuses := image("agent:2")(pod) && asked.Add(1) > 1 && time.Now().Before(until())
		if refuses {
			refusals.Add(1)
		}
		return refuses
	})
	// The rollout has to outlast the deadline by far.
	e.AddNodes("node", 12)
	e.roll(quickly, agent("1"))
	e.Kubelets.Script(func(_ *corev1.Pod, conduct *tc.Conduct) { conduct.Start = 2 * time.Second })
	e.roll(quickly, agent("2"))
	e.Must(errors.Join(e.has("agent", census{"agent:2": 12})(), tc.Want(refusals.Load() > 0, "no pod was refused")))
}

func TestWebhookRefusesOnlyTheNewRevision(t *testing.T) {
	e := beside(t)
	e.Webhook(image("agent:2"))
	e.AddNodes("node", 3)
	e.roll("", agent("1"))
	stays := e.unrestarted("agent")
	e.Configure("rollout: {progressDeadline: 4s}", agent("2"))
	e.condition(daemon.RolloutFailed, "True RolledBack", "the webhook says no")
	e.Must(stays())
}

func TestStuckCanary(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 12)
	e.roll(quickly, agent("1", tc.MaxUnavailable("3")))
	hold := []byte(`{"metadata":{"finalizers":["example.com/hold"]}}`)
	e.Must(tc.Err(e.Client.CoreV1().Pods(tc.Namespace).Patch(e.Context, e.podOn("agent", "node-1").Name, types.MergePatchType, hold, metav1.PatchOptions{})))
	e.roll(quickly, agent("2", tc.MaxUnavailable("3")))
	e.Must(e.has("agent", census{"agent:2": 11, "agent:1 unready": 1, "agent:2 unready": 1})())
	e.condition(daemon.NodesSkipped, "True OldPodStopping", "node-1")
}

// A finalizer can keep a deleted pod that was never bound, and so can a delete that is cut short.
func TestDeletedPodThatNeverStartedHoldsNothingUp(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 2)
		e.roll("", agent("1"))
		running := e.podOn("agent", "node-1")
		stray := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{
				GenerateName: running.GenerateName, Labels: running.Labels, OwnerReferences: running.OwnerReferences, Finalizers: []string{"example.com/hold"},
			},
			Spec: *running.Spec.DeepCopy(),
		}
		stray.Spec.NodeName, stray.Spec.SchedulingGates = "", []corev1.PodSchedulingGate{{Name: "example.com/wait"}}
		e.Must(e.Client.CoreV1().Pods(tc.Namespace).Delete(e.Context, e.createPod(stray).Name, metav1.DeleteOptions{}))
		e.roll("", agent("2"))
		e.Eventually(e.has("agent", census{"agent:2": 2}))
	})
}

func TestSkipFreesAStuckNodesSlot(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 4)
	e.roll("", agent("1"), csi("1"))
	e.fails("anything to skip", "rollout", "skip", "node-1")
	e.scripted(tc.Ignored, on("node-1"))
	e.Configure("rollout: {progressDeadline: 3s}", agent("2"), csi("1"))
	e.condition(daemon.RolloutStalled, "True OldPodStopping", "rollout skip")
	e.fails("not found", "rollout", "skip", "agent")
	e.Promises.Excuse("node-1")
	e.cli("rollout", "skip", "node-1")
	e.rolledOut()
	e.condition(daemon.NodesSkipped, "True SkippedByUser", "node-1")
}

func TestWrongClock(t *testing.T) {
	e := beside(t)
	slow := func(ds *appsv1.DaemonSet) { ds.Spec.MinReadySeconds = 2 }
	e.Kubelets.Script(func(pod *corev1.Pod, conduct *tc.Conduct) {
		if on("node-2")(pod) {
			conduct.Clock = 15 * time.Minute
		}
	})
	e.AddNodes("node", 3)
	e.roll(quickly, agent("1", slow))
	e.roll(quickly, agent("2", slow))
	e.Must(e.has("agent", census{"agent:2": 3})())
}

func TestQuota(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 12)
		e.roll(quickly, agent("1", tc.MaxUnavailable("25%")))
		e.SetQuota(cpus("1800m"))
		e.Configure(quickly, agent("2", requesting("200m"), tc.MaxUnavailable("25%")))
		e.condition(daemon.RolloutStalled, "True NoRoom", "exceeded quota: daemons")
		e.Must(e.has("agent", census{"agent:1": 7, "agent:2": 5})())

		e.SetQuota(cpus("3"))
		e.rolledOut()

		// With no room for one more pod, a release that needs no more deletes each old pod first.
		e.Eventually(e.has("agent", census{"agent:2": 12}))
		e.SetQuota(cpus("2400m"))
		e.roll("rollout: {canaryNodes: 0}", agent("3", requesting("200m"), tc.MaxUnavailable("25%")))
		e.Must(e.has("agent", census{"agent:3": 12})())
	})
}

func TestCanaryUnderAFullQuota(t *testing.T) {
	both(t, func(e *env) {
		// The canary comes to an empty node.
		e.Promises.Excuse(e.AddNodes("node", 4)...)
		e.roll("", agent("1"))
		e.SetQuota(cpus("400m"))
		e.roll("", agent("2"))
		e.event("Promoted", "its canary passed")
	})
}

func TestJoiningPool(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 6)
		e.roll(quickly, agent("1", tc.MaxUnavailable("50%")))
		odd := tc.Names("odd", 3)
		e.scripted(tc.CrashLoops, func(pod *corev1.Pod) bool { return image("agent:2")(pod) && slices.Contains(odd, pod.Spec.NodeName) })
		e.roll(quickly, agent("2", tc.MaxUnavailable("50%")))
		e.opens(e.AddNodes("odd", 3, tc.Gated)...)
		e.condition(daemon.RolledOut, "False RolledBack", "odd-")
		e.Must(e.has("agent", census{"agent:1": 9})())
	})
}

func TestFailureWithinMaxFailed(t *testing.T) {
	e := beside(t)
	const settings = "rollout: {progressDeadline: 5s, maxFailed: 1}"
	e.AddNodes("node", 5)
	e.roll(settings, agent("1"))
	e.scripted(tc.CrashLoops, func(pod *corev1.Pod) bool { return image("agent:2")(pod) && on("node-3")(pod) })
	e.roll(settings, agent("2"))
	kept := e.has("agent", census{"agent:1": 1, "agent:2": 4})
	e.Must(errors.Join(kept(), contains(e.cli("status"), "node-3 (ReleaseFailed: keeps revision"), contains(e.cli("rollout", "history"), "stays on 1 node: node-3")))

	// The finding outlives both the controller and the restored pod.
	e.restart()
	restored := e.podOn("agent", "node-3")
	e.deletePod(restored)
	e.Eventually(func() error {
		return errors.Join(tc.Want(e.podOn("agent", "node-3").UID != restored.UID, "the pod is still there"), kept())
	})

	e.Kubelets.Script(nil)
	e.cli("rollout", "retry")
	e.rolledOut()
	e.Must(e.has("agent", census{"agent:2": 5})())

	// A release that is complete is aborted only by name.
	e.Must(contains(e.cli("status", "-o", "json"), "watchedUntil"))
	e.fails("name its DaemonSet", "rollout", "abort")
	e.cli("rollout", "pause")
	e.condition(daemon.RolledOut, "True Complete", "during the pause")
	output, err := e.try("rollout", "abort", "agent")
	e.Must(errors.Join(err, contains(output, "until `rollout resume`")))
	e.cli("rollout", "resume")
	e.Eventually(e.has("agent", census{"agent:1": 5}))
	e.cli("rollout", "retry")
	e.rolledOut()
}

func TestLostDriver(t *testing.T) {
	e := beside(t)
	const settings = "{gate: {csiDrivers: [csi.example.com]}, rollout: {progressDeadline: 8s}}"
	// This plays the registrar, which only version 1 has.
	e.OnPod(func(pod *corev1.Pod) {
		csiNode := &storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: pod.Spec.NodeName}}
		csiNode.Spec.Drivers = []storagev1.CSINodeDriver{{Name: "csi.example.com", NodeID: csiNode.Name}}
		// The same event may come twice, and the cluster may be stopping.
		if image("csi:1")(pod) && tc.Serves(pod) {
			_, _ = e.Client.StorageV1().CSINodes().Create(e.Context, csiNode, metav1.CreateOptions{})
		} else if image("csi:1")(pod) && pod.DeletionTimestamp != nil {
			_ = e.Client.StorageV1().CSINodes().Delete(e.Context, csiNode.Name, metav1.DeleteOptions{})
		}
	})
	nodes := e.AddNodes("node", 5, tc.Gated)
	e.roll(settings, agent("1"), csi("1", tc.MaxUnavailable("2")))
	e.opens(nodes...)
	// The Agent's release meets the same node, and is not blamed for the driver.
	e.Configure(settings, agent("2"), csi("2", tc.MaxUnavailable("2")))
	e.fails("csi.example.com is not registered", "rollout", "status", "csi")
	e.cli("rollout", "status", "agent")
	e.Must(errors.Join(e.has("csi", census{"csi:1": 5})(), equal("nodes harmed", 1, e.Promises.Tally("csi").Lost.Len())))
}

func TestRestartHasACanary(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 6)
	e.roll("rollout: {canarySoak: 1h}", agent("1", tc.MaxUnavailable("100%")), csi("1"))
	stays := e.unrestarted("csi")
	e.cli("rollout", "restart", "agent")
	e.condition(daemon.RolledOut, "False Canary", "available on 1 of 6")
	e.quiet()
	e.Must(equal("nodes restarted", 1, e.Promises.Tally("agent").Lost.Len()))
	e.roll("", agent("1", tc.MaxUnavailable("100%")), csi("1"))
	e.Must(errors.Join(stays(), equal("pods deleted", 6, e.Promises.Tally("agent").Deleted), contains(e.cli("rollout", "history"), "to restart the pods")))
}

func TestTypoUnderOnDelete(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 4)
	e.roll("", agent("1", onDelete))
	e.Eventually(e.has("agent", census{"agent:1": 4}))
	stays := e.unrestarted("agent")
	e.Configure("", agent("1", onDelete, selecting(corev1.LabelOSStable, "linuz")))
	e.condition(daemon.RolledOut, "False AwaitingPromotion", "maxShrink")
	e.quiet()
	e.Must(stays())
}

// noise gives the template an environment variable of so many KiB that does not compress.
func noise(seed byte, kib int) tc.Edit {
	random := make([]byte, kib<<10*3/4)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(random) // it cannot fail
	return podSpec(func(spec *corev1.PodSpec) {
		spec.Containers[0].Env = []corev1.EnvVar{{Name: "NOISE", Value: base64.StdEncoding.EncodeToString(random)}}
	})
}

func TestLargeTemplate(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 2)
	for i, seed := range []byte{1, 1, 1, 2} {
		e.roll("", agent(fmt.Sprint(i), noise(seed, 400)))
	}
	e.Must(e.has("agent", census{"agent:3": 2})())

	stays := e.unrestarted("agent")
	e.Configure("", agent("4", noise(3, 800)))
	e.fails("does not fit in its ConfigMap", "rollout", "status")
	e.Must(stays())
}

func TestOrphanedInMidSurge(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 8)
	e.roll("", agent("1", tc.MaxSurge("2")))
	e.scripted(tc.NotReady, image("agent:2"))
	e.Configure("rollout: {canaryNodes: 0}", agent("2", tc.MaxSurge("2")))
	surging := e.has("agent", census{"agent:1": 8, "agent:2 unready": 2})
	e.Eventually(surging)
	before := e.stored("agent")
	e.Must(e.Client.AppsV1().DaemonSets(tc.Namespace).Delete(e.Context, "agent", metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationOrphan)}))
	e.Eventually(func() error { return tc.Want(e.stored("agent").UID != before.UID, "the DaemonSet is not stored again") })
	e.quiet()
	e.Must(surging())
	// The built-in controller takes a pod with the DaemonSet's template generation to be up to date.
	e.Eventually(func() error {
		status := e.stored("agent").Status
		return equal("nodes with a pod, and with an updated one", []int32{8, 0}, []int32{status.CurrentNumberScheduled, status.UpdatedNumberScheduled})
	})
	e.Kubelets.Script(nil)
	e.rolledOut()
	e.Eventually(e.has("agent", census{"agent:2": 8}))
	tally := e.Promises.Tally("agent")
	e.Must(equal("most nodes with two pods, and with none", []int{2, 0}, []int{tally.MostDoubled, tally.MostDown}))
}
