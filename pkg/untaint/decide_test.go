package untaint_test

import (
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/untaint"
)

var joined = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

func minute(n int) time.Time { return joined.Add(time.Duration(n) * time.Minute) }

// scene starts as a node at minute 2, whose one required pod started at minute 1 and is Ready.
type scene struct {
	untaint.Snapshot
	set *untaint.Required
	pod *view.Pod
}

func newScene() *scene {
	gate := config.DefaultGate()
	s := &scene{Snapshot: untaint.Snapshot{Now: minute(2), Gate: gate, Node: &view.Node{}}}
	s.Node.UID, s.Node.CreationTimestamp, s.Node.Spec.Taints = "machine", metav1.NewTime(joined), []corev1.Taint{gate.Taint}
	s.pod = &view.Pod{Bound: true, Ready: true, Started: minute(1), Controller: view.Controller{UID: "agent"}}
	s.pod.CreationTimestamp = metav1.NewTime(joined)
	s.pod.Labels = map[string]string{"app": "agent"}
	ds := &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{UID: "agent"}, Spec: appsv1.DaemonSetSpec{Selector: &metav1.LabelSelector{MatchLabels: s.pod.Labels}}}
	s.Required = []untaint.Required{untaint.Required{Pods: []*view.Pod{s.pod}}.Stored(ds)}
	s.set = &s.Required[0]
	return s
}

func (s *scene) exclude() {
	ds := &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{UID: "agent"}}
	ds.Spec.Template.Spec.NodeSelector = map[string]string{"os": "other"}
	*s.set = untaint.Required{}.Stored(ds)
}

// After a late hand-over a node has our waiting pod and the built-in controller's, both with random names.
func TestTwoPodsGiveOneDecision(t *testing.T) {
	for _, podNames := range [][2]string{{"agent-a", "agent-z"}, {"agent-z", "agent-a"}} {
		s := newScene()
		ours, builtins := *s.pod, *s.pod
		ours.Name, ours.UID, ours.Bound, ours.Ready = podNames[0], types.UID(podNames[0]), false, false
		ours.Waits, ours.Origin = true, &view.Origin{Why: view.Update}
		builtins.Name, builtins.UID, builtins.Bound, builtins.Ready = podNames[1], types.UID(podNames[1]), false, false
		builtins.Trouble = view.Unschedulable
		s.set.Pods = []*view.Pod{&ours, &builtins}
		s.Now, s.Gate.OnTimeout = minute(6), config.TimeoutRemove

		if d := untaint.Decide(s.Snapshot); d.Open || d.Phase != untaint.WaitingForPods || d.Reason != untaint.PodUnschedulable {
			t.Errorf("ours is %s: got %s, %s and open %t", ours.Name, d.Phase, d.Reason, d.Open)
		}
	}
}

func TestDecide(t *testing.T) {
	const none = -1
	missing, unready := func(s *scene) { s.set.Pods = nil }, func(s *scene) { s.pod.Ready = false }
	orphan := func(s *scene) { s.pod.Controller = view.Controller{} }
	for name, c := range map[string]struct {
		change   func(*scene)
		phase    untaint.Phase
		reason   untaint.Reason
		deadline int // the minute
		open     bool
	}{
		"Ready":                     {func(*scene) {}, untaint.Opening, "", none, true},
		"Ready long after timeouts": {func(s *scene) { s.Now = minute(999) }, untaint.Opening, "", none, true},
		"missing":                   {missing, untaint.WaitingForPods, untaint.PodMissing, 5, false},
		"another's pod":             {func(s *scene) { s.pod.Controller.UID = "other" }, untaint.WaitingForPods, untaint.PodMissing, 5, false},
		"an orphan":                 {orphan, untaint.WaitingForPods, untaint.PodMissing, 5, false},
		"in a hand-over":            {func(s *scene) { orphan(s); unready(s); s.pod.Offered = true }, untaint.Starting, untaint.PodNotReady, 11, false},
		"in another's hand-over":    {func(s *scene) { orphan(s); s.pod.Offered, s.pod.Labels = true, nil }, untaint.WaitingForPods, untaint.PodMissing, 5, false},
		"refused":                   {func(s *scene) { missing(s); s.set.Refusal = "no" }, untaint.CreationFailing, untaint.PodRefused, 5, false},
		"created after a refusal":   {func(s *scene) { unready(s); s.set.Refusal = "no" }, untaint.Starting, untaint.PodNotReady, 11, false},
		"of an earlier machine":     {func(s *scene) { s.pod.CreationTimestamp.Time = minute(-1) }, untaint.WaitingForPods, untaint.PodStale, 5, false},
		"terminating":               {func(s *scene) { s.pod.DeletionTimestamp = &metav1.Time{} }, untaint.WaitingForPods, untaint.PodTerminating, 11, false},
		"unbound":                   {func(s *scene) { unready(s); s.pod.Bound = false }, untaint.Starting, untaint.PodUnscheduled, 5, false},
		"crash-looping":             {func(s *scene) { unready(s); s.pod.Trouble = view.CrashLooping }, untaint.CrashLooping, untaint.PodCrashLooping, 11, false},
		"no start time":             {func(s *scene) { unready(s); s.pod.Started, s.Now = time.Time{}, minute(12) }, untaint.Starting, untaint.PodNotReady, 15, false},
		"recreated late":            {func(s *scene) { unready(s); s.pod.Started, s.Now = minute(14), minute(16) }, untaint.TimedOut, untaint.PodNotReady, 15, false},
		"required later":            {func(s *scene) { missing(s); s.set.Since, s.Now = minute(60), minute(61) }, untaint.WaitingForPods, untaint.PodMissing, 65, false},
		"gated later": {func(s *scene) {
			unready(s)
			s.Node.TaintedLate, s.Now = map[string]time.Time{s.Gate.Taint.Key: minute(60)}, minute(61)
		}, untaint.Starting, untaint.PodNotReady, 70, false},
		"timeout removes": {func(s *scene) { missing(s); s.Now, s.Gate.OnTimeout = minute(6), config.TimeoutRemove }, untaint.TimedOut, untaint.PodMissing, 5, true},
		"timeout in a dry run": {func(s *scene) {
			missing(s)
			s.Now, s.Gate.OnTimeout, s.Gate.DryRun = minute(6), config.TimeoutRemove, true
		}, untaint.TimedOut, untaint.PodMissing, 5, false},
		"timeout unseen": {func(s *scene) {
			*s.set, s.Now, s.Gate.OnTimeout = untaint.Required{}, minute(99), config.TimeoutRemove
		}, untaint.TimedOut, untaint.DaemonSetUnknown, 15, false},
		"excluded":             {(*scene).exclude, untaint.Blocked, untaint.NodeIneligible, 5, false},
		"excluded and skipped": {func(s *scene) { s.exclude(); s.Gate.IfIneligible = config.IneligibleSkip }, untaint.Opening, "", none, true},
		"a taint is not skipped": {func(s *scene) {
			missing(s)
			s.Gate.IfIneligible, s.Node.Spec.Taints = config.IneligibleSkip, append(s.Node.Spec.Taints, corev1.Taint{Key: "other", Effect: corev1.TaintEffectNoSchedule})
		}, untaint.Blocked, untaint.UntoleratedTaint, 5, false},
		"an earlier machine's driver": {func(s *scene) {
			s.Gate.CSIDrivers, s.CSINode = []string{"d"}, &view.CSINode{NodeUID: "earlier", Drivers: []string{"d"}}
		}, untaint.Starting, untaint.DriverNotRegistered, 11, false},
		"removal refused": {func(s *scene) { s.RemovalRefused = "no" }, untaint.Blocked, untaint.RemovalRefused, none, true},
		"dry run":         {func(s *scene) { s.Gate.DryRun = true }, untaint.Blocked, untaint.DryRun, none, false},
	} {
		s := newScene()
		c.change(s)
		d := untaint.Decide(s.Snapshot)
		deadline := none
		if !d.Deadline.IsZero() {
			deadline = int(d.Deadline.Sub(joined) / time.Minute)
		}
		if d.Phase != c.phase || d.Reason != c.reason || deadline != c.deadline || d.Open != c.open {
			t.Errorf("%s: got %s, %s, a deadline at minute %d and open %t", name, d.Phase, d.Reason, deadline, d.Open)
		}
	}
}
