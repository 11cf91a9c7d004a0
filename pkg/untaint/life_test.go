package untaint_test

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/untaint"
)

// step changes a scene at a minute. The decision then has a reason, and a deadline at a minute.
type step struct {
	minute   int
	change   func(*scene)
	reason   untaint.Reason
	deadline int
}

const noClock = -1

func tainted(key string) func(*scene) {
	return func(s *scene) {
		s.Node.Spec.Taints = append(s.Node.Spec.Taints, corev1.Taint{Key: key, Effect: corev1.TaintEffectNoSchedule})
	}
}

func all(changes ...func(*scene)) func(*scene) {
	return func(s *scene) {
		for _, change := range changes {
			change(s)
		}
	}
}

func TestANodesLife(t *testing.T) {
	nothing, onlyGated := all(), func(s *scene) { s.Node.Spec.Taints = s.Node.Spec.Taints[:1] }
	missing, unready := func(s *scene) { s.set.Pods = nil }, func(s *scene) { s.pod.Ready = false }
	newPod := func(origin *view.Origin, waits bool) func(*scene) {
		return func(s *scene) {
			pod := &view.Pod{Controller: s.pod.Controller, Origin: origin, Waits: waits, Bound: !waits}
			pod.UID, pod.CreationTimestamp = "new", metav1.NewTime(s.Now)
			if s.set.Pods = []*view.Pod{pod}; !waits {
				pod.Started = s.Now.Add(-3 * time.Hour)
			}
		}
	}
	gpuRule := func(s *scene) {
		s.Gate.Rules = []config.Rule{{Resources: []corev1.ResourceName{"gpu"}}}
		if err := s.Gate.Rules[0].Nodes.UnmarshalText([]byte("gpu")); err != nil {
			t.Fatal(err)
		}
	}
	reboot := func(s *scene) {
		s.Node.Status.NodeInfo.BootID, s.Node.Reboot, s.Node.AliveSince = "second", view.Reboot{Seen: s.Now, Written: s.Now}, joined
		s.pod.Reported = joined
	}
	for name, steps := range map[string][]step{
		"the cloud provider is slow": {
			{2, all(missing, tainted("node.cloudprovider.kubernetes.io/uninitialized")), untaint.NodeStarting, noClock},
			{60, onlyGated, untaint.PodMissing, 65},
		},
		"the network may be waiting for the gate": {{2, all(missing, tainted(corev1.TaintNodeNotReady)), untaint.NodeStarting, 12}, {9, onlyGated, untaint.PodMissing, 14}},
		"the network's wait starts after the cloud provider's": {
			{2, all(missing, tainted(corev1.TaintNodeNotReady), tainted("karpenter.sh/unregistered")), untaint.NodeStarting, noClock},
			{15, func(s *scene) { s.Node.Spec.Taints = s.Node.Spec.Taints[:2] }, untaint.NodeStarting, 25},
		},
		"NotReady for a moment":                            {{2, all(unready, gpuRule), untaint.PodNotReady, 11}, {10, tainted(corev1.TaintNodeNotReady), untaint.NodeStarting, 11}},
		"labels are not waited for long without a network": {{1, all(gpuRule, tainted(corev1.TaintNodeNotReady)), untaint.NodeStarting, noClock}, {2, nothing, "", noClock}},
		"a label brings a rule late":                       {{2, all(unready, gpuRule), untaint.PodNotReady, 11}, {9, func(s *scene) { s.Node.Labels = map[string]string{"gpu": "yes"} }, untaint.PodNotReady, 19}},
		"a DaemonSet selects the node late": {
			{2, (*scene).exclude, untaint.NodeIneligible, 5},
			{4, func(s *scene) { s.Node.Labels = map[string]string{"os": "other"} }, untaint.PodMissing, 9},
		},
		"a pod that tolerates a booting node": {{2, all(unready, tainted(corev1.TaintNodeNotReady)), untaint.NodeStarting, 11}},
		"the controller was away":             {{60, all(missing, func(s *scene) { s.Began = s.Now }), untaint.PodMissing, 65}},
		"a restart keeps the readiness clock": {{8, all(unready, func(s *scene) { s.Began = s.Now }), untaint.PodNotReady, 11}},
		"a namespace was closed to us": {
			{2, func(s *scene) { s.set.Known = false }, untaint.DaemonSetUnknown, 15},
			{60, all(missing, func(s *scene) { s.set.Known = true }), untaint.PodMissing, 65},
		},
		"a pod is deleted late": {{2, unready, untaint.PodNotReady, 11}, {8, missing, untaint.PodMissing, 13}, {9, newPod(nil, false), untaint.PodNotReady, 15}},
		"we replace a pod": {
			{2, unready, untaint.PodNotReady, 11},
			{10, newPod(&view.Origin{}, true), untaint.PodUnscheduled, noClock},
			{30, newPod(&view.Origin{}, false), untaint.PodNotReady, 40},
		},
		"we replace a pod between two decisions": {{2, unready, untaint.PodNotReady, 11}, {10, newPod(&view.Origin{}, false), untaint.PodNotReady, 20}},
		"a rollout deletes the old pod first": {
			{10, func(s *scene) { s.pod.DeletionTimestamp, s.set.RollingSince = &metav1.Time{}, s.Now }, untaint.PodTerminating, noClock},
			{30, missing, untaint.PodMissing, 35},
		},
		"a rule's timeout is shorter than the gate's": {{2, all(unready, func(s *scene) {
			s.Gate.Rules = []config.Rule{{ReadinessTimeout: metav1.Duration{Duration: 3 * time.Minute}}}
		}), untaint.PodNotReady, 4}},
		"reported after a reboot":                {{2, reboot, untaint.PodNotReported, 11}, {2, func(s *scene) { s.pod.Reported = s.Now.Add(time.Second) }, "", noClock}},
		"reported in the second of a reboot":     {{2, reboot, untaint.PodNotReported, 11}, {2, func(s *scene) { s.pod.Reported, s.pod.Heard = s.Now, s.Now.Add(1) }, "", noClock}},
		"a report from before a reboot is late":  {{2, all(reboot, func(s *scene) { s.pod.Heard = s.Now.Add(1) }), untaint.PodNotReported, 11}},
		"the kubelet finds nothing to report":    {{2, reboot, untaint.PodNotReported, 11}, {3, nothing, "", noClock}},
		"the kubelet has yet to be Ready itself": {{2, all(reboot, func(s *scene) { s.Node.AliveSince = time.Time{} }), untaint.PodNotReported, 11}, {9, nothing, untaint.PodNotReported, 11}},
	} {
		s := newScene()
		for _, step := range steps {
			s.Now = minute(step.minute)
			step.change(s)
			d, deadline := untaint.Decide(s.Snapshot), noClock
			if s.Previous = &d; !d.Deadline.IsZero() {
				deadline = int(d.Deadline.Sub(joined) / time.Minute)
			}
			if d.Reason != step.reason || deadline != step.deadline {
				t.Errorf("%s, at minute %d: got %q and a deadline at minute %d", name, step.minute, d.Reason, deadline)
			}
		}
	}
}

func TestAnyOfWaitsForWhatMightSelectTheNode(t *testing.T) {
	other := config.Key{Namespace: "other", Name: "agent"}
	for name, c := range map[string]struct {
		first  func(*scene)
		second untaint.Required
		reason untaint.Reason
	}{
		"one is Ready, and one cannot be read": {all(), untaint.Required{}, ""},
		"one is starting, and one is missing":  {func(s *scene) { s.pod.Ready = false }, untaint.Required{}.Stored(nil), untaint.PodNotReady},
		"one excludes it, and one is missing":  {(*scene).exclude, untaint.Required{}.Stored(nil), untaint.DaemonSetMissing},
		"one is starting, and one is unseen":   {func(s *scene) { s.pod.Ready = false }, untaint.Required{}, untaint.PodNotReady},
	} {
		s := newScene()
		c.first(s)
		s.set.ByRule, c.second.ByRule, c.second.Key = true, true, other
		s.Required, s.Gate.Rules = append(s.Required, c.second), []config.Rule{{AnyOf: []config.Key{s.set.Key, other}}}
		s.Now, s.Gate.OnTimeout = minute(99), config.TimeoutRemove
		// No timeout opens a node on which an unseen pod may yet become Ready.
		if d := untaint.Decide(s.Snapshot); d.Reason != c.reason || d.Open != (c.reason == "" || c.second.Known) {
			t.Errorf("%s: got %q and open %t", name, d.Reason, d.Open)
		}
	}
}
