package integration

// These tests cover what a DaemonSet controller is expected to do at all.

import (
	"errors"
	"fmt"
	"strconv"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubernetes/pkg/controller"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
)

type counts struct{ Desired, Current, Ready, Updated, Misscheduled int32 }

func (e *env) status(want counts) func() error {
	return func() error {
		ds := e.stored("agent")
		s := ds.Status
		return errors.Join(
			equal("status", want, counts{s.DesiredNumberScheduled, s.CurrentNumberScheduled, s.NumberReady, s.UpdatedNumberScheduled, s.NumberMisscheduled}),
			equal("observed generation", ds.Generation, s.ObservedGeneration))
	}
}

func all(n int32) counts { return counts{Desired: n, Current: n, Ready: n, Updated: n} }

func onDelete(ds *appsv1.DaemonSet) {
	ds.Spec.UpdateStrategy.Type = appsv1.OnDeleteDaemonSetStrategyType
}

func (e *env) revisions() []appsv1.ControllerRevision {
	list, err := e.Client.AppsV1().ControllerRevisions(tc.Namespace).List(e.Context, metav1.ListOptions{})
	e.Must(err)
	return list.Items
}

func TestEveryNodeGetsOnePod(t *testing.T) {
	both(t, func(e *env) {
		e.AddNode("first")
		e.roll("", agent("1"), csi("1", onDelete))
		e.Eventually(e.status(all(1)))
		e.AddNodes("later", 4)
		e.Eventually(e.status(all(5)))
		e.Eventually(e.has("csi", census{"csi:1": 5}))
		for _, pod := range e.pods("agent") {
			e.Must(tc.Want(metav1.IsControlledBy(&pod, e.stored("agent")), "pod %s has the owners %v", pod.Name, pod.OwnerReferences))
		}
		e.quiet()
	})
}

func TestEndedPodsAreReplaced(t *testing.T) {
	both(t, func(e *env) {
		e.Promises.Excuse(e.AddNodes("node", 2)...)
		e.roll("", agent("1"))
		fates := map[types.UID]tc.Fate{e.podOn("agent", "node-1").UID: tc.Rejected, e.podOn("agent", "node-2").UID: tc.Succeeded}
		e.Kubelets.Script(func(pod *corev1.Pod, conduct *tc.Conduct) {
			if fate, picked := fates[pod.UID]; picked {
				conduct.Fate = fate
			}
		})
		e.Eventually(func() error {
			return errors.Join(equal("pods created", 4, e.Promises.Tally("agent").Created), e.has("agent", census{"agent:1": 2})())
		})
	})
}

func TestSelectorAndAffinityPickTheNodes(t *testing.T) {
	both(t, func(e *env) {
		e.AddNode("both", tc.Labelled("zone", "a"), tc.Labelled("disk", "ssd"))
		e.AddNode("named", tc.Labelled("zone", "a"))
		e.AddNode("only-zone", tc.Labelled("zone", "a"))
		e.AddNode("only-disk", tc.Labelled("disk", "ssd"))
		e.roll("", agent("1", selecting("zone", "a"), podSpec(func(spec *corev1.PodSpec) {
			spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
				NodeSelectorTerms: []corev1.NodeSelectorTerm{
					{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "disk", Operator: corev1.NodeSelectorOpExists}}},
					{MatchFields: []corev1.NodeSelectorRequirement{{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{"named"}}}},
				},
			}}}
		})))
		e.Eventually(e.status(all(2)))
		e.podOn("agent", "both")
		e.podOn("agent", "named")

		e.Promises.Excuse("both")
		e.ChangeNode("both", tc.Labelled("zone", "b"))
		e.Eventually(e.has("agent", census{"agent:1": 1}))
	})
}

func TestNodeConditionsAndTaints(t *testing.T) {
	both(t, func(e *env) {
		e.AddNode("not-ready", func(n *corev1.Node) { n.Status.Conditions[0].Status = corev1.ConditionFalse })
		e.AddNode("cordoned", func(n *corev1.Node) { n.Spec.Unschedulable = true },
			tc.Tainted(corev1.Taint{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule}))
		e.AddNode("no-network", tc.Tainted(corev1.Taint{Key: corev1.TaintNodeNetworkUnavailable, Effect: corev1.TaintEffectNoSchedule}))
		e.AddNode("tainted", tc.Tainted(dedicated))
		e.roll("", agent("1", podSpec(func(spec *corev1.PodSpec) { spec.HostNetwork = true })), csi("1"))
		e.Eventually(e.has("agent", census{"agent:1": 3}))
		e.Eventually(e.has("csi", census{"csi:1": 2}))

		e.ChangeNode("tainted", tc.Untainted(dedicated.Key))
		e.Eventually(e.has("agent", census{"agent:1": 4}))

		// NoSchedule leaves a running pod alone, and NoExecute does not.
		stays := e.unrestarted("agent")
		e.ChangeNode("tainted", tc.Tainted(dedicated))
		e.Consistently(time.Second, stays)
		e.Promises.Excuse("tainted")
		e.ChangeNode("tainted", tc.Tainted(corev1.Taint{Key: "example.com/evict", Effect: corev1.TaintEffectNoExecute}))
		e.Eventually(e.has("agent", census{"agent:1": 3}))
	})
}

func cpu(amount string) tc.NodeOption {
	return func(n *corev1.Node) { n.Status.Allocatable[corev1.ResourceCPU] = resource.MustParse(amount) }
}

func TestPodWaitsForRoom(t *testing.T) {
	both(t, func(e *env) {
		e.AddNode("small", cpu("50m"))
		e.AddNode("large")
		e.Configure("", agent("1"))
		e.run()
		e.Eventually(e.status(counts{Desired: 2, Current: 2, Ready: 1, Updated: 2}))
		e.condition(daemon.RolledOut, "False", "small", "Insufficient cpu")
		e.ChangeNodeStatus("small", cpu("1"))
		e.rolledOut()
	})
}

func TestStatusIsWrittenWhileCreationFails(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 5)
		lift := e.denyAgentPods()
		e.Configure("", agent("1"))
		e.run()
		e.Eventually(e.status(counts{Desired: 5}))
		lift()
		e.rolledOut()
	})
}

// The counts of Kubernetes' own test of a rolling update with tolerations.
func TestTolerationsComeAndGo(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("plain", 4)
		e.Promises.Excuse(e.AddNodes("tainted", 3, tc.Tainted(dedicated))...)
		for i, step := range []struct {
			edit tc.Edit
			pods int32
		}{{tc.MaxSurge("1"), 4}, {toleratesDedicated, 7}, {tc.MaxSurge("1"), 4}, {toleratesDedicated, 7}} {
			e.roll("", agent(strconv.Itoa(i), tc.MaxSurge("1"), step.edit))
			e.Eventually(e.status(all(step.pods)))
		}
		e.Must(e.Client.CoreV1().Nodes().Delete(e.Context, "tainted-1", metav1.DeleteOptions{}))
		// The built-in controller waits for the pod collector, which does not run here.
		if e.Builtin {
			e.deletePod(e.podOn("agent", "tainted-1"))
		}
		e.Eventually(func() error { return equal("desired", 6, e.stored("agent").Status.DesiredNumberScheduled) })
	})
}

func TestOnDeleteIsStoredAndNeverRolled(t *testing.T) {
	both(t, func(e *env) {
		e.Promises.Excuse(e.AddNodes("node", 3)...)
		e.roll("", agent("1", onDelete))
		e.Eventually(e.has("agent", census{"agent:1": 3}))
		stays := e.unrestarted("agent")
		e.roll("", agent("2", onDelete))
		e.quiet()
		e.Must(stays())
		e.deletePod(e.podOn("agent", "node-1"))
		e.Eventually(e.has("agent", census{"agent:1": 2, "agent:2": 1}))

		e.roll("", agent("2"))
		e.Must(e.has("agent", census{"agent:2": 3})())
	})
}

func TestStrayPodsOnABareAPIServer(t *testing.T) {
	e := bare(t)
	e.Promises.Excuse(e.AddNodes("node", 4)...)
	orphan := e.createPod(barePod("orphan", agent("1").Spec.Template, "node-1"))
	e.roll("", agent("1", onDelete))
	e.Eventually(func() error {
		pod := e.podOn("agent", "node-1")
		return tc.Want(pod.UID == orphan.UID && metav1.IsControlledBy(pod, e.stored("agent")), "the orphan is not adopted: %v", pod.ObjectMeta)
	})

	e.Eventually(e.has("agent", census{"agent:1": 4}))
	stays := e.unrestarted("agent")
	duplicate := barePod("duplicate", agent("1").Spec.Template, "node-2")
	duplicate.OwnerReferences = e.podOn("agent", "node-2").OwnerReferences
	e.scripted(tc.NotReady, func(pod *corev1.Pod) bool { return pod.Name == duplicate.Name })
	e.createPod(duplicate)
	e.Eventually(stays)

	relabelled := e.podOn("agent", "node-3")
	e.Must(tc.Err(e.Client.CoreV1().Pods(tc.Namespace).Patch(e.Context, relabelled.Name, types.MergePatchType, []byte(`{"metadata":{"labels":{"app":"debug"}}}`), metav1.PatchOptions{})))
	e.Eventually(e.has("agent", census{"agent:1": 4}))
	e.Must(equal("owners of the relabelled pod", nil, e.pods("debug")[0].OwnerReferences))

	e.Must(e.Client.CoreV1().Nodes().Delete(e.Context, "node-4", metav1.DeleteOptions{}))
	e.Eventually(e.has("agent", census{"agent:1": 3}))
	e.quiet()
}

func TestRevisionsAreKeptToTheirLimit(t *testing.T) {
	both(t, func(e *env) {
		e.AddNode("node")
		for _, tag := range []string{"1", "2", "3", "4", "3"} {
			e.roll("", agent(tag, func(ds *appsv1.DaemonSet) { ds.Spec.RevisionHistoryLimit = new(int32(1)) }))
		}
		e.Eventually(func() error {
			numbers := map[int64]bool{}
			for _, r := range e.revisions() {
				numbers[r.Revision] = r.Labels[appsv1.ControllerRevisionHashLabelKey] == e.podOn("agent", "node").Labels[appsv1.ControllerRevisionHashLabelKey]
			}
			return equal("revisions, and whether the pod has their hash", map[int64]bool{4: false, 5: true}, numbers)
		})
	})
}

func TestRevisionNameCollision(t *testing.T) {
	e := bare(t)
	e.AddNode("node")
	e.roll("", agent("1"))
	next := e.stored("agent").Spec.Template
	next.Spec.Containers[0].Image = "agent:2"
	squatter := &appsv1.ControllerRevision{
		ObjectMeta: metav1.ObjectMeta{Name: "agent-" + controller.ComputeHash(&next, nil)}, Data: runtime.RawExtension{Raw: []byte(`{"other":true}`)},
	}
	e.Must(tc.Err(e.Client.AppsV1().ControllerRevisions(tc.Namespace).Create(e.Context, squatter, metav1.CreateOptions{})))
	e.roll("", agent("2"))
	e.Eventually(func() error {
		return errors.Join(equal("collisions", new(int32(1)), e.stored("agent").Status.CollisionCount), equal("revisions", 3, len(e.revisions())))
	})
}

func TestDuplicateRevisionsAreMerged(t *testing.T) {
	e := bare(t)
	e.AddNode("node")
	e.roll("", agent("1"))
	e.Eventually(func() error { return equal("revisions", 1, len(e.revisions())) })
	stays, twin := e.unrestarted("agent"), e.revisions()[0]
	twin.ObjectMeta = metav1.ObjectMeta{Name: "agent-twin", Labels: twin.Labels, OwnerReferences: twin.OwnerReferences}
	twin.Labels[appsv1.ControllerRevisionHashLabelKey], twin.Revision = "twin", 2
	e.Must(tc.Err(e.Client.AppsV1().ControllerRevisions(tc.Namespace).Create(e.Context, &twin, metav1.CreateOptions{})))
	e.Eventually(func() error {
		return errors.Join(equal("revisions", 1, len(e.revisions())), equal("hash", "twin", e.podOn("agent", "node").Labels[appsv1.ControllerRevisionHashLabelKey]))
	})
	e.Must(stays())
}

func TestAutoFindsOutWhoFillsNodes(t *testing.T) {
	both(t, func(e *env) {
		e.Install("no-builtin.yaml")
		e.AddNodes("node", 2)
		e.Configure("", agent("1"))
		e.run("--builtin-controller=auto")
		e.rolledOut()
		e.Eventually(e.status(all(2)))
		_, ours := e.podOn("agent", "node-1").Labels[names.Revision]
		e.Must(equal("whether we made the pod", !e.Builtin, ours))
	})
}

func TestCriticalPodsSkipTheSchedulerOnGatedNodes(t *testing.T) {
	both(t, func(e *env) {
		annotated := func(ds *appsv1.DaemonSet) {
			ds.Spec.Template.Annotations = map[string]string{"scheduler.alpha.kubernetes.io/critical-pod": ""}
		}
		e.roll("", agent("1", tc.Critical), csi("1", annotated))
		// The scheduler would find no room here.
		e.AddNode("full", tc.Gated, cpu("10m"))
		e.opens("full")
		e.Must(equal("priority class", "system-node-critical", e.podOn("csi", "full").Spec.PriorityClassName))
		e.Must(equal("bindings", "[]", fmt.Sprint(e.Writes("kube-scheduler"))))
	})
}
