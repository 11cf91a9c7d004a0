package untaint

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// Reason names the first check that a gated node fails.
type Reason string

// The reasons, in the order of their checks.
const (
	DaemonSetUnknown    Reason = "DaemonSetUnknown"
	DaemonSetMissing    Reason = "DaemonSetMissing"
	NodeIneligible      Reason = "NodeIneligible"
	UntoleratedTaint    Reason = "UntoleratedTaint"
	GateEvicts          Reason = "GateEvicts"
	PodRefused          Reason = "PodRefused"
	PodMissing          Reason = "PodMissing"
	PodStale            Reason = "PodStale"
	PodTerminating      Reason = "PodTerminating"
	PodFailed           Reason = "PodFailed"
	PodUnschedulable    Reason = "PodUnschedulable"
	PodUnscheduled      Reason = "PodUnscheduled"
	PodCrashLooping     Reason = "PodCrashLooping"
	PodCannotStart      Reason = "PodCannotStart"
	PodNotReady         Reason = "PodNotReady"
	DriverNotRegistered Reason = "DriverNotRegistered"
	RemovalRefused      Reason = "RemovalRefused"
	DryRun              Reason = "DryRun"
)

// subject is one required DaemonSet on one node.
type subject struct {
	Required
	gate config.Gate
	node *view.Node
	fit  scheduling.Fit
	pod  *view.Pod // the one that is nearest to serving, or nil
	// replacing is set if we created one of the node's pods in place of another.
	replacing bool
}

// check is a statement of fact. Each may take those before it to hold.
type check struct {
	fact   string
	reason Reason
	phase  Phase
	// absent is set if failing means that the pod is not on the node.
	absent bool
	// unless says how the fact fails to hold, or is empty if it holds.
	unless func(subject) string
}

func when(fails bool, format string, args ...any) string {
	if !fails {
		return ""
	}
	return fmt.Sprintf(format, args...)
}

var checks = []check{
	{"its namespace can be read", DaemonSetUnknown, Blocked, false, func(s subject) string {
		return when(!s.Known, "its pods cannot be listed yet")
	}},
	{"it exists", DaemonSetMissing, WaitingForPods, true, func(s subject) string {
		return when(s.UID == "", "the DaemonSet is not stored")
	}},
	{"it selects the node", NodeIneligible, Blocked, true, func(s subject) string {
		return when(!s.fit.Selected(), "%s; if the node does not need it, set `ifIneligible: skip` under gate", s.fit)
	}},
	{"it tolerates the node's other taints", UntoleratedTaint, Blocked, true, func(s subject) string {
		return when(!s.fit.Start && !s.placed(), "%s", s.fit)
	}},
	{"the gate does not evict it", GateEvicts, Blocked, true, func(s subject) string {
		evicts := slices.ContainsFunc(s.node.Spec.Taints, func(t corev1.Taint) bool {
			return s.gate.Is(t) && t.Effect == corev1.TaintEffectNoExecute && !s.Constraints.Tolerates(&t)
		})
		return when(evicts, "the gate has the effect NoExecute here, which needs `placement: builtin` under gate")
	}},
	{"admission takes its pod", PodRefused, CreationFailing, true, func(s subject) string {
		return when(s.pod == nil && s.Refusal != "", "%s", s.Refusal)
	}},
	{"it has a pod for the node", PodMissing, WaitingForPods, true, func(s subject) string {
		return when(s.pod == nil, "no pod has been created")
	}},
	{"the pod was made for this machine", PodStale, WaitingForPods, true, func(s subject) string {
		return when(s.pod.Predates(s.node), "pod %s is older than the node", s.pod.Name)
	}},
	{"the pod is not terminating", PodTerminating, WaitingForPods, false, func(s subject) string {
		return when(s.pod.Terminating(), "pod %s is terminating", s.pod.Name)
	}},
	{"the pod has not ended", PodFailed, CrashLooping, false, troubled(view.Ended)},
	{"the node has room for the pod", PodUnschedulable, WaitingForPods, true, troubled(view.Unschedulable)},
	{"the pod is bound", PodUnscheduled, Starting, true, func(s subject) string {
		return when(!s.pod.Bound, "pod %s waits for the scheduler", s.pod.Name)
	}},
	{"the pod is not crash-looping", PodCrashLooping, CrashLooping, false, troubled(view.CrashLooping)},
	{"the pod's containers can start", PodCannotStart, Starting, false, troubled(view.CannotStart)},
	{"the pod is Ready", PodNotReady, Starting, false, func(s subject) string {
		return when(!s.pod.Ready, "pod %s: %s", s.pod.Name, cmp.Or(s.pod.Message, "not Ready yet"))
	}},
}

func troubled(trouble view.Trouble) func(subject) string {
	return func(s subject) string { return when(s.pod.Trouble == trouble, "pod %s: %s", s.pod.Name, s.pod.Message) }
}

// Reasons lists every reason.
func Reasons() []Reason {
	var all []Reason
	for _, c := range checks {
		all = append(all, c.reason)
	}
	return append(all, DriverNotRegistered, RemovalRefused, DryRun)
}

func newSubject(snapshot Snapshot, required Required) subject {
	s := subject{Required: required, gate: snapshot.Gate, node: snapshot.Node}
	s.fit = required.Constraints.Tolerating(s.gate.Toleration()).Check(&s.node.Node)
	for _, pod := range required.Pods {
		if !required.has(pod) {
			continue
		}
		if s.pod == nil || s.prefers(pod, s.pod) {
			s.pod = pod
		}
		s.replacing = s.replacing || pod.Origin != nil && !pod.Predates(s.node)
	}
	return s
}

// prefers picks the pod that is nearer to serving, and then the younger, whose clock runs out last.
func (s subject) prefers(a, b *view.Pod) bool {
	return cmp.Or(s.nearness(a)-s.nearness(b), a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.UID, b.UID)) > 0
}

func (s subject) nearness(pod *view.Pod) int {
	switch {
	case pod.Predates(s.node):
		return 0
	case pod.Terminating():
		return 1
	case pod.Terminal():
		return 2
	case pod.Waits:
		return 3
	case !pod.Bound:
		return 4
	case !pod.Ready:
		return 5
	default:
		return 6
	}
}

func (s subject) placed() bool { return s.pod != nil && s.pod.Bound && !s.pod.Predates(s.node) }

// served needs no other check: a pod that runs there has passed them all.
func (s subject) served() bool { return s.Known && s.placed() && s.pod.Serving() }

func (s subject) skipped() bool {
	return s.Known && s.UID != "" && !s.fit.Selected() && s.gate.IfIneligible == config.IneligibleSkip
}

// firstFailure returns the index of the first check that fails, or len(checks).
func (s subject) firstFailure() (int, string) {
	for i, c := range checks {
		if s.served() {
			break
		}
		if message := c.unless(s); message != "" {
			return i, message
		}
	}
	return len(checks), ""
}
