package integration

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
)

func longAgo() metav1.Time { return metav1.NewTime(time.Now().Add(-time.Hour)) }

func TestRolloutsUseTheirBudget(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 10)
		e.roll("", agent("1", tc.MaxSurge("25%")), csi("1", tc.MaxUnavailable("3")))
		e.Kubelets.Script(func(_ *corev1.Pod, conduct *tc.Conduct) { conduct.Start = time.Second })
		e.roll("", agent("2", tc.MaxSurge("25%")), csi("2", tc.MaxUnavailable("3")))
		e.Eventually(e.has("agent", census{"agent:2": 10}))
		e.Eventually(e.has("csi", census{"csi:2": 10}))
		e.Eventually(e.status(all(10)))
		surge, plain := e.Promises.Tally("agent"), e.Promises.Tally("csi")
		e.Must(equal("most nodes with two Agents, without an Agent and without the plugin", []int{3, 0, 3}, []int{surge.MostDoubled, surge.MostDown, plain.MostDown}))
		e.event("Promoted", "its canary passed")
		e.event("RolloutComplete")
		e.quiet()
	})
}

func TestSurgePastTaints(t *testing.T) {
	both(t, func(e *env) {
		e.Promises.Excuse(e.AddNodes("dedicated", 2, tc.Tainted(dedicated))...)
		e.AddNodes("plain", 4)
		e.roll("", agent("1", tc.MaxSurge("1"), toleratesDedicated))
		e.roll("", agent("2", tc.MaxSurge("1")))
		e.Eventually(e.has("agent", census{"agent:2": 4}))
		e.Must(equal("pods created", 6+4, e.Promises.Tally("agent").Created))
	})
}

func TestNodeTaintedSinceKeepsItsPod(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 3)
		e.roll("", agent("1", tc.MaxSurge("1")))
		e.ChangeNode("node-1", tc.Tainted(dedicated))
		e.roll("", agent("2", tc.MaxSurge("1")))
		e.Eventually(e.has("agent", census{"agent:1": 1, "agent:2": 2}))
		e.condition(daemon.NodesSkipped, "True", "node-1", dedicated.Key)
		e.ChangeNode("node-1", tc.Untainted(dedicated.Key))
		e.Eventually(e.has("agent", census{"agent:2": 3}))
	})
}

func TestDeadNodes(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 8)
		e.roll("", agent("1"))
		e.KillNode("node-1", longAgo())
		e.KillNode("node-2", longAgo())
		e.roll("", agent("2"))
		e.Must(e.has("agent", census{"agent:1 unready": 2, "agent:2": 6})())
		e.condition(daemon.NodesSkipped, "True NodeNotReady: 2 nodes", "node-1", "node-2")
		e.quiet()
		e.ReviveNode("node-1")
		e.ReviveNode("node-2")
		e.Eventually(e.has("agent", census{"agent:2": 8}))
		e.condition(daemon.NodesSkipped, "False")
	})
}

func TestReleaseKillsNodes(t *testing.T) {
	both(t, func(e *env) {
		const settings = "rollout: {canaryNodes: 0, progressDeadline: 20s}"
		e.AddNodes("node", 6)
		e.roll(settings, agent("1", tc.MaxUnavailable("2")))
		e.scripted(tc.Ignored, image("agent:2"))
		e.Configure(settings, agent("2", tc.MaxUnavailable("2")))
		stopped := e.has("agent", census{"agent:1": 4, "agent:2 unready": 2})
		e.Eventually(stopped)
		for _, pod := range e.pods("agent") {
			if tc.Image(&pod) == "agent:2" {
				e.KillNode(tc.NodeOf(&pod), metav1.Now())
			}
		}
		e.condition(daemon.RolloutStalled, "True NodeDied")
		e.restart()
		e.Consistently(21*time.Second, stopped)
		e.condition(daemon.RolloutFailed, "False")
	})
}

func TestBrokenRelease(t *testing.T) {
	both(t, func(e *env) {
		const settings = "rollout: {progressDeadline: 10s}"
		e.AddNodes("node", 20)
		e.roll("", agent("1", tc.MaxUnavailable("25%")))
		e.Configure(settings, agent("broken", tc.MaxUnavailable("25%")))
		e.condition(daemon.RolledOut, "False Canary", "CrashLoopBackOff")
		e.opens(e.AddNodes("new", 3, tc.Gated)...)
		e.fails("CrashLoopBackOff", "rollout", "status")
		e.condition(daemon.RolledOut, "False RolledBack")
		e.Eventually(e.has("agent", census{"agent:1": 23}))
		e.event("RolledBack", "progress deadline")
		e.event("FailureConfirmed", "keeps the previous revision")
		e.Eventually(e.metric(1, "dsreadiness_rollout_verdicts_total", "RolledBack"))
		e.Eventually(e.metric(1, "dsreadiness_rollout_failed"))

		// The verdict outlives a restart, and a change of form.
		e.restart()
		e.Configure(settings+"\n# a comment", agent("broken", tc.MaxUnavailable("25%")))
		e.quiet()
		e.condition(daemon.RolloutFailed, "True RolledBack")
		e.Must(equal("nodes harmed", 1, e.Promises.Tally("agent").Lost.Len()))
	})
}

func TestBrokenSurge(t *testing.T) {
	t.Parallel()
	for _, canaries := range []string{"0", "1"} {
		t.Run("canaryNodes="+canaries, func(t *testing.T) {
			both(t, func(e *env) {
				e.AddNodes("node", 10)
				e.roll("", agent("1", tc.MaxSurge("1")))
				e.Configure("rollout: {progressDeadline: 6s, canaryNodes: "+canaries+"}", agent("broken", tc.MaxSurge("1")))
				e.Eventually(e.has("agent", census{"agent:1": 10, "agent:broken unready": 1}))
				pods := e.pods("agent")
				node := tc.NodeOf(&pods[slices.IndexFunc(pods, func(pod corev1.Pod) bool { return image("agent:broken")(&pod) })])
				e.Promises.Excuse(node)
				e.scripted(tc.NotReady, on(node))
				e.Eventually(e.has("agent", census{"agent:1": 9, "agent:1 unready": 1, "agent:broken unready": 1}))
				// That node is bad now, and the next one gives the verdict.
				e.event("BadNode", node)
				e.condition(daemon.RolloutFailed, "True RolledBack")
				e.Kubelets.Script(nil)
				e.Eventually(e.has("agent", census{"agent:1": 10}))
				e.Must(equal("other nodes harmed", 0, e.Promises.Tally("agent").Lost.Len()))
			})
		})
	}
}

func TestYoungPods(t *testing.T) {
	both(t, func(e *env) {
		slow := func(ds *appsv1.DaemonSet) { ds.Spec.MinReadySeconds = 60 }
		e.AddNodes("node", 10)
		e.Configure("rollout: {canaryNodes: 0}", agent("1", slow))
		e.run()
		e.Eventually(e.has("agent", census{"agent:1": 10}))
		e.Configure("rollout: {canaryNodes: 0}", agent("2", slow))
		one := e.has("agent", census{"agent:1": 9, "agent:2": 1})
		e.Eventually(one)
		e.Consistently(3*time.Second, one)
	})
}

func TestFleetIsBroken(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 8)
		e.Configure("", agent("broken"))
		e.run()
		e.Eventually(e.has("agent", census{"agent:broken unready": 8}))
		e.scripted(tc.NotReady, func(pod *corev1.Pod) bool { return image("agent:2")(pod) && pod.Spec.NodeName != "node-1" })
		e.Configure("", agent("2"))
		// All at once, though the budget is one, and only after the canary.
		e.Eventually(e.has("agent", census{"agent:2": 1, "agent:2 unready": 7}))
		e.event("Promoted", "its canary passed")
		e.Kubelets.Script(nil)
		e.rolledOut()
	})
}

func TestRefusedPod(t *testing.T) {
	t.Parallel()
	for _, canaries := range []string{"0", "1"} {
		t.Run("canaryNodes="+canaries, func(t *testing.T) {
			both(t, func(e *env) {
				e.Apply("test", []byte(`{apiVersion: v1, kind: Namespace, metadata: {name: datadog, labels: {pod-security.kubernetes.io/enforce: baseline}}}`))
				e.AddNodes("node", 6)
				e.roll("", agent("1", tc.MaxUnavailable("3")))
				stays := e.unrestarted("agent")
				e.Configure("rollout: {progressDeadline: 5s, canaryNodes: "+canaries+"}",
					agent("2", tc.MaxUnavailable("3"), podSpec(func(spec *corev1.PodSpec) { spec.HostPID = true })))
				e.condition(daemon.RolledOut, "False", "violates PodSecurity")
				e.condition(daemon.RolloutFailed, "True RolledBack", "violates PodSecurity")
				e.quiet()
				e.Must(stays())
			})
		})
	}
}

func TestSelectorTypo(t *testing.T) {
	both(t, func(e *env) {
		nodes := e.AddNodes("node", 10)
		e.roll("", agent("1"))
		stays := e.unrestarted("agent")
		e.Configure("rollout: {canaryNodes: 0}", agent("1", selecting(corev1.LabelOSStable, "linuz")))
		e.condition(daemon.RolledOut, "False AwaitingPromotion", "10 of 10 nodes", "maxShrink")
		e.quiet()
		e.Must(stays())

		e.Promises.Excuse(nodes...)
		e.cli("rollout", "promote")
		e.Eventually(e.has("agent", census{}))
	})
}

func TestHostPortAndSurge(t *testing.T) {
	both(t, func(e *env) {
		port := podSpec(func(spec *corev1.PodSpec) {
			spec.Containers[0].Ports = []corev1.ContainerPort{{ContainerPort: 8125, HostPort: 8125}}
		})
		e.AddNodes("node", 4)
		e.Configure("", agent("1", tc.MaxSurge("2"), port))
		e.run()
		e.event("InputRefused", "surgeFallback: replace")
		for _, tag := range []string{"1", "2"} {
			e.roll("rollout: {surgeFallback: replace}", agent(tag, tc.MaxSurge("2"), port))
		}
		e.Must(e.has("agent", census{"agent:2": 4})())
	})
}

func TestFullNode(t *testing.T) {
	t.Parallel()
	for _, settings := range []string{"canaryNodes: 0", "canaryNodes: 1"} {
		t.Run(settings, func(t *testing.T) {
			both(t, func(e *env) {
				e.AddNode("full", cpu("150m"))
				e.AddNodes("roomy", 4)
				e.roll("", agent("1", tc.MaxSurge("1")))
				e.roll("rollout: {"+settings+"}", agent("2", tc.MaxSurge("1")))
				e.Eventually(e.has("agent", census{"agent:1": 1, "agent:2": 4}))
				e.condition(daemon.NodesSkipped, "True NoRoom", "full", "Insufficient cpu")

				e.Configure("rollout: {surgeFallback: replace}", agent("2", tc.MaxSurge("1")))
				e.Eventually(e.has("agent", census{"agent:2": 5}))
			})
		})
	}
}

// podCreations counts our requests, and not the built-in controller's.
func (e *env) podCreations() int {
	return len(slices.DeleteFunc(slices.Clone(e.Writes(names.Program)), func(w string) bool { return w != "POST /api/v1/namespaces/datadog/pods" }))
}

func TestRejectedPodsBackOff(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 3)
		e.roll("", agent("1", tc.MaxSurge("1")))
		e.scripted(tc.Rejected, func(pod *corev1.Pod) bool { return on("node-1")(pod) && image("agent:2")(pod) })
		before := e.podCreations()
		e.roll("", agent("2", tc.MaxSurge("1")))
		e.condition(daemon.NodesSkipped, "True PodRejected", "node-1", "OutOfcpu")
		began := time.Now()
		e.Eventually(func() error { return tc.Want(e.podCreations() >= before+2+4, "the node has not been tried four times") })
		e.Consistently(3*time.Second, func() error {
			return tc.Want(e.podCreations() <= before+2+5, "%d pods were created in %s", e.podCreations()-before, time.Since(began))
		})
		// A new template does not wait for the back-off.
		e.roll("", agent("3", tc.MaxSurge("1")))
		e.Eventually(e.has("agent", census{"agent:3": 3}))
	})
}

func TestRejectedFirstPodsBackOff(t *testing.T) {
	both(t, func(e *env) {
		e.roll("", agent("1", tc.Critical))
		e.scripted(tc.Rejected, on("node"))
		e.AddNode("node", tc.Gated)
		e.Eventually(func() error { return tc.Want(e.podCreations() >= 3, "the node has not been tried three times") })
		e.Consistently(2*time.Second, func() error { return tc.Want(e.podCreations() <= 6, "%d pods were created", e.podCreations()) })
		e.Kubelets.Script(nil)
		e.opens("node")
	})
}

func TestCountsDuringSurge(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 3)
		e.roll("", agent("1", tc.MaxSurge("1")))
		e.Kubelets.Script(func(_ *corev1.Pod, conduct *tc.Conduct) { conduct.Stop = time.Hour })
		e.roll("", agent("2", tc.MaxSurge("1")))
		e.Must(e.has("agent", census{"agent:1 unready": 3, "agent:2": 3})())
		e.Eventually(e.metric(3, "dsreadiness_rollout_nodes", "updated"))
		if !e.Builtin {
			e.Eventually(e.status(all(3)))
		}
	})
}

func TestBrokenReleasesInARowCostOneNode(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 6)
		e.roll("", agent("1", tc.MaxUnavailable("3")))
		for i := range 3 {
			tag := fmt.Sprint("broken-", i)
			e.Configure("", agent(tag, tc.MaxUnavailable("3")))
			e.Eventually(e.has("agent", census{"agent:1": 5, "agent:" + tag + " unready": 1}))
		}
		// Reverting restarts only the pod that had changed.
		e.roll("", agent("1", tc.MaxUnavailable("3")))
		tally := e.Promises.Tally("agent")
		e.Must(errors.Join(e.has("agent", census{"agent:1": 6})(), equal("nodes harmed", 1, tally.Lost.Len())))
	})
}

func TestBrokenFirstInstallIsMended(t *testing.T) {
	both(t, func(e *env) {
		nodes := e.AddNodes("node", 4, tc.Gated)
		e.Configure("", agent("broken"))
		e.run()
		e.held("node-1", "PodCrashLooping")
		e.roll("", agent("2"))
		e.opens(nodes...)
	})
}

func TestAddedTolerationRestartsNothing(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 3)
		e.roll("", agent("1"))
		stays := e.unrestarted("agent")
		e.roll("", agent("1", toleratesDedicated))
		e.Eventually(e.status(all(3)))
		e.Must(stays())
		for _, pod := range e.pods("agent") {
			e.Must(contains(fmt.Sprint(pod.Spec.Tolerations), dedicated.Key))
		}
	})
}

func TestCanarySoaksAndPauses(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 6)
		e.roll("", agent("1"), csi("1"))
		e.Configure("daemonSets: {agent: {rollout: {canaryNodes: 30%, canarySoak: 1h}}, csi: {rollout: {paused: true}}}", agent("2"), csi("2"))
		e.Eventually(e.has("agent", census{"agent:1": 4, "agent:2": 2}))
		e.quiet()
		e.Must(errors.Join(e.has("agent", census{"agent:1": 4, "agent:2": 2})(), e.has("csi", census{"csi:1": 6})()))
		e.fails("paused by the ConfigMap", "rollout", "resume", "csi")
		e.fails("not rolled out", "rollout", "status", "--timeout=1s")

		e.roll("rollout: {canarySoak: 1s}", agent("2"), csi("2"))
		e.Must(errors.Join(e.has("agent", census{"agent:2": 6})(), e.has("csi", census{"csi:2": 6})()))
	})
}

func TestFailureAfterPromotion(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 5)
		e.roll("", agent("1"))
		e.scripted(tc.CrashLoops, func(pod *corev1.Pod) bool { return image("agent:2")(pod) && on("node-3")(pod) })
		e.Configure("rollout: {progressDeadline: 6s, onFailure: pause}", agent("2"))
		e.condition(daemon.RolloutFailed, "True Paused", "node-3")
		e.quiet()
		e.Must(e.has("agent", census{"agent:1": 2, "agent:2": 2, "agent:2 unready": 1})())

		e.cli("rollout", "abort", "agent")
		e.Eventually(e.has("agent", census{"agent:1": 5}))
		e.Must(contains(e.cli("rollout", "history"), "Promoted", "RolloutFailed", "RolledBack", "agent:2"))
		e.fails("nothing to abort", "rollout", "abort", "agent")
	})
}

func TestKilledEverySecond(t *testing.T) {
	t.Parallel()
	for name, strategy := range map[string]tc.Edit{"surge": tc.MaxSurge("10%"), "plain": tc.MaxUnavailable("10%")} {
		t.Run(name, func(t *testing.T) {
			both(t, func(e *env) {
				e.AddNodes("node", 60)
				e.roll("", agent("1", strategy))
				e.Kubelets.Script(func(_ *corev1.Pod, conduct *tc.Conduct) {
					conduct.Start, conduct.Stop = 700*time.Millisecond, time.Second
				})
				e.Configure("", agent("2", strategy))
				random, kills := rand.New(rand.NewPCG(60, 1)), 0
				tc.Within(e.T, 4*time.Minute, func() error {
					time.Sleep(time.Duration(random.Int64N(int64(1500 * time.Millisecond))))
					e.controller.Crash()
					e.controller, kills = e.Run(binary, "-v=2"), kills+1
					return e.has("agent", census{"agent:2": 60})()
				})
				e.rolledOut()
				e.Must(tc.Want(kills >= 5, "the controller was killed only %d times", kills))
			})
		})
	}
}
