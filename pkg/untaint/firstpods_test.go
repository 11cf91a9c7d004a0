package untaint

import (
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/features"
	featurestesting "k8s.io/client-go/features/testing"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/caches"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

var readyAgent, absentAgent = config.Key{Namespace: "ns", Name: "ready"}, config.Key{Namespace: "ns", Name: "absent"}

// someFirstPods has three nodes. "waiting" lacks a condition, and has a Ready pod of readyAgent. "due" waits for nothing.
func someFirstPods(t *testing.T) (f *firstPods, waiting *view.Node) {
	t.Helper()
	gate := config.DefaultGate()
	gate.Rules = []config.Rule{{Conditions: []config.Condition{{Type: "Checked", Status: corev1.ConditionTrue}}}}
	node := func(name string, checked corev1.ConditionStatus, taints ...corev1.Taint) *corev1.Node {
		return &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: name, ResourceVersion: "1"}, Spec: corev1.NodeSpec{Taints: taints},
			Status: corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: "Checked", Status: checked}}},
		}
	}
	agent := &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Namespace: readyAgent.Namespace, Name: readyAgent.Name, UID: "ready"}}
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: agent.Namespace, Name: "pod", OwnerReferences: []metav1.OwnerReference{
			*metav1.NewControllerRef(agent, appsv1.SchemeGroupVersion.WithKind("DaemonSet")),
		}},
		Spec:   corev1.PodSpec{NodeName: "waiting"},
		Status: corev1.PodStatus{Phase: corev1.PodRunning, Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}},
	}
	// The fake client cannot stream a list.
	featurestesting.SetFeatureDuringTest(t, features.WatchListClient, false)
	client := fake.NewClientset(agent, pod, node("waiting", corev1.ConditionFalse, gate.Taint), node("due", corev1.ConditionTrue, gate.Taint), node("open", corev1.ConditionFalse))

	store, err := state.Open(t.Context(), client.CoreV1().ConfigMaps("ns"), "state")
	if err == nil {
		err = store.Accept(t.Context(), &config.Input{Gate: gate}, &corev1.ConfigMap{})
	}
	if err != nil {
		t.Fatal(err)
	}
	cluster := caches.New(client)
	cluster.Start(t.Context())
	t.Cleanup(cluster.Wait)
	cluster.Use(t.Context(), []string{"ns"})
	cluster.Nodes.Wait(t.Context())
	cluster.Namespace("ns").DaemonSets.Wait(t.Context())
	cluster.Namespace("ns").Pods.Wait(t.Context())
	return newOpener(&scope{Options: Options{Caches: cluster, State: store}}).firstPods, cluster.Nodes.Get("", "waiting")
}

func TestOnlyANodeThatStaysGatedGetsAPodFromUs(t *testing.T) {
	f, waiting := someFirstPods(t)
	check := func(when, node string, want bool) {
		t.Helper()
		if got := f.beginCreate(node, absentAgent); got != want {
			t.Errorf("%s: a create on %s may begin: %t", when, node, got)
		}
	}
	for node, want := range map[string]bool{"waiting": true, "due": false, "open": false, "gone": false} {
		check("at first", node, want)
	}
	f.beginOpening(waiting)
	check("while a timeout opens it", "waiting", false)
	f.staysGated("waiting")
	check("after it turned out not to be due", "waiting", true)
	f.failsToOpen("due")
	check("after its opening was refused", "due", true)
}

func TestAFailingOpeningLeavesAGapOnlyForACreateThatItTurnedAway(t *testing.T) {
	f, waiting := someFirstPods(t)
	f.beginOpening(waiting)
	f.failsToOpen("waiting")
	if from := f.beginOpening(waiting); !from.IsZero() {
		t.Errorf("the second patch waits until %v, with no create to wait for", from)
	}
	if f.beginCreate("waiting", absentAgent) {
		t.Error("a create may begin during the second patch")
	}
	f.failsToOpen("waiting")
	if f.beginOpening(waiting).IsZero() {
		t.Error("the third patch does not wait for that create")
	}
	if !f.beginCreate("waiting", absentAgent) {
		t.Error("the create is turned away again")
	}
}

func TestAnOpeningWaitsUntilAPodCanHaveBeenSeen(t *testing.T) {
	for name, c := range map[string]struct {
		daemonSet         config.Key
		answered, created bool
		wait              time.Duration
	}{
		"the create has no answer":      {absentAgent, false, false, longestCreate},
		"the create failed":             {absentAgent, true, false, 0},
		"the pod was created":           {absentAgent, true, true, watchLag},
		"the pod is Ready":              {readyAgent, true, true, 0},
		"it is Ready before the answer": {readyAgent, false, false, 0},
	} {
		f, waiting := someFirstPods(t)
		before := time.Now()
		if f.beginCreate("waiting", c.daemonSet); c.answered {
			f.endCreate("waiting", c.daemonSet, c.created)
		}
		from := f.beginOpening(waiting)
		if waits := !from.IsZero(); waits != (c.wait > 0) || waits && (from.Before(before.Add(c.wait)) || from.After(time.Now().Add(c.wait))) {
			t.Errorf("%s: at %v the node may open from %v, and should wait %s", name, before, from, c.wait)
		}
	}
}
