package untaint

import (
	"cmp"
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// The reasons of the checks on a DaemonSet.
const (
	DaemonSetUnknown Reason = "DaemonSetUnknown"
	GateNotTolerated Reason = "GateNotTolerated"
	DaemonSetMissing Reason = "DaemonSetMissing"
	NodeIneligible   Reason = "NodeIneligible"
	UntoleratedTaint Reason = "UntoleratedTaint"
	GateEvicts       Reason = "GateEvicts"
	PodRefused       Reason = "PodRefused"
	PodMissing       Reason = "PodMissing"
	PodStale         Reason = "PodStale"
	PodTerminating   Reason = "PodTerminating"
	PodFailed        Reason = "PodFailed"
	PodUnschedulable Reason = "PodUnschedulable"
	PodUnscheduled   Reason = "PodUnscheduled"
	PodCrashLooping  Reason = "PodCrashLooping"
	PodCannotStart   Reason = "PodCannotStart"
	PodNotReady      Reason = "PodNotReady"
	PodNotReported   Reason = "PodNotReported"
)

// accessReasons come before a node's own, since the node may never finish starting because of them.
var accessReasons = []advised{
	{DaemonSetUnknown, "Add the namespace to the chart's `namespaces` if the DaemonSet is in the ConfigMap, and to `readNamespaces` if it is another team's."},
	{GateNotTolerated, "Ask the DaemonSet's owners to tolerate the gate, or switch on the chart's tolerateGate policy."},
}

var daemonSetReasons = []advised{
	{DaemonSetMissing, "If the DaemonSet is in the ConfigMap, `status` says what keeps it from being stored. If it is another team's, install it, or correct its name under gate.rules."},
	{NodeIneligible, "Give the node the labels that the DaemonSet selects. If it does not need that DaemonSet, change the settings as the message says."},
	{UntoleratedTaint, "Remove that taint, or add a toleration to the manifest. For a DaemonSet in the ConfigMap, that restarts no pod."},
	{GateEvicts, "Register nodes with the effect NoSchedule, or set `placement: builtin` under gate."},
	{PodRefused, "Fix the policy, quota or ServiceAccount that the message names. The pod is tried again by itself."},
	{PodMissing, "Wait a moment. If no pod comes, check that the controller runs, and that `status` does not show the DaemonSet as Blocked. Then read its events. " +
		"If it shows as Released, we place no more pods: run `gate open` on the node, so that the built-in controller can."},
	{PodStale, "Wait: the pod of the earlier machine is being replaced, or started again."},
	{PodTerminating, "Wait for the pod to go. If it stays, look at its finalizers and at the kubelet."},
	{PodFailed, "Read the kubelet's message. The pod is replaced after a back-off."},
	{PodUnschedulable, "Make room on the node, or give the pod priorityClassName: system-node-critical."},
	{PodUnscheduled, "Wait a moment. If the pod stays unbound, check the scheduler and the pod's scheduling gates."},
	{PodCrashLooping, "Read the pod's log with `kubectl logs --previous`."},
	{PodCannotStart, "Fix the image, Secret or ConfigMap that the message names."},
	{PodNotReady, "Wait for the pod. If it stays unready, `kubectl describe pod` shows what it waits for."},
	{PodNotReported, "Wait for the kubelet to start the pod again. If that takes long, read the kubelet's log."},
}

// check is a statement of fact. Each may take those before it to hold.
type check struct {
	fact   string
	reason Reason
	phase  Phase
	// only picks the subjects to which the check applies. Nil picks all.
	only func(*subject) bool
	// unless says how the fact fails to hold, or is empty if it holds.
	unless func(*subject) string
}

func when(fails bool, format string, args ...any) string {
	if !fails {
		return ""
	}
	return fmt.Sprintf(format, args...)
}

func loading(s *subject) bool      { return s.Loading }
func ours(s *subject) bool         { return !s.Foreign }
func foreign(s *subject) bool      { return s.Foreign }
func awaitsLabels(s *subject) bool { return s.need == onceSelected }
func needsAll(s *subject) bool     { return s.need == always }
func rebooted(s *subject) bool     { return hasRebooted(s.node) }
func hasPassingTaint(s *subject) bool {
	return !s.placed() && s.untolerated(isPassing) != nil
}

var checks = []check{
	{"it has been read", DaemonSetUnknown, WaitingForPods, loading, func(*subject) string {
		return "the controller is still listing it and its pods"
	}},
	{"its namespace can be read", DaemonSetUnknown, Blocked, nil, func(s *subject) string {
		return when(!s.Known, "%s", cmp.Or(s.Denial, "its pods cannot be listed"))
	}},
	{"it exists", DaemonSetMissing, WaitingForPods, nil, func(s *subject) string {
		return when(s.UID == "", "the DaemonSet does not exist")
	}},
	{"it selects the node", NodeIneligible, Blocked, needsAll, func(s *subject) string {
		return when(!s.fit.Selected(), "%s; if the node does not need it, set `ifIneligible: skip` under gate", s.fit)
	}},
	{"it selects the node", NodeIneligible, WaitingForPods, awaitsLabels, func(s *subject) string {
		return when(!s.fit.Selected(), "%s, which may get its labels later; if the node does not need it, narrow the rule's `nodes`", s.fit)
	}},
	{"it tolerates the gate", GateNotTolerated, Blocked, foreign, func(s *subject) string {
		taint := s.untolerated(s.snapshot.Gate.Is)
		if taint == nil || s.placed() && taint.Effect != corev1.TaintEffectNoExecute {
			return ""
		}
		return "it does not tolerate the gate " + taint.ToString() + ", so its pod cannot start before the node opens"
	}},
	{"it tolerates the node's other taints", UntoleratedTaint, Blocked, nil, func(s *subject) string {
		return when(!s.fit.Start && !s.placed(), "%s", s.fit)
	}},
	{"the gate does not evict it", GateEvicts, Blocked, ours, func(s *subject) string {
		evicts := s.untolerated(func(t corev1.Taint) bool { return s.snapshot.Gate.Is(t) && t.Effect == corev1.TaintEffectNoExecute })
		return when(evicts != nil, "the gate has the effect NoExecute here, which needs `placement: builtin` under gate")
	}},
	// The node's own check says more, and comes first among the reasons.
	{"the node takes new pods", PodMissing, WaitingForPods, hasPassingTaint, func(s *subject) string {
		return "its pod cannot be placed until the taint " + s.untolerated(isPassing).Key + " goes"
	}},
	{"admission takes its pod", PodRefused, CreationFailing, ours, func(s *subject) string {
		return when(s.pod == nil && s.Refusal != "", "%s", s.Refusal)
	}},
	{"it has a pod for the node", PodMissing, WaitingForPods, nil, func(s *subject) string {
		return when(s.pod == nil, "no pod has been created")
	}},
	{"the pod was made for this machine", PodStale, WaitingForPods, nil, func(s *subject) string {
		return when(s.stale(s.pod), "pod %s is older than the node", s.pod.Name)
	}},
	{"the pod is not terminating", PodTerminating, WaitingForPods, nil, func(s *subject) string {
		return when(s.pod.Terminating(), "pod %s is terminating", s.pod.Name)
	}},
	{"the pod has not ended", PodFailed, CrashLooping, nil, troubled(view.Ended)},
	{"the node has room for the pod", PodUnschedulable, WaitingForPods, nil, troubled(view.Unschedulable)},
	{"the pod is bound", PodUnscheduled, Starting, nil, func(s *subject) string {
		return when(!s.pod.Bound, "pod %s waits for the scheduler", s.pod.Name)
	}},
	{"the pod is not crash-looping", PodCrashLooping, CrashLooping, nil, troubled(view.CrashLooping)},
	{"the pod's containers can start", PodCannotStart, Starting, nil, troubled(view.CannotStart)},
	{"the pod's status is from after the reboot", PodNotReported, Starting, rebooted, func(s *subject) string {
		return when(s.pod.Ready && s.snapshot.fromEarlierBoot(s.pod), "pod %s was Ready before the node rebooted, and has not been reported since", s.pod.Name)
	}},
	{"the pod is Ready", PodNotReady, Starting, nil, func(s *subject) string {
		return when(!s.pod.Ready, "pod %s: %s", s.pod.Name, cmp.Or(s.pod.Message, "not Ready yet"))
	}},
}

func troubled(trouble view.Trouble) func(*subject) string {
	return func(s *subject) string {
		return when(s.pod.Trouble == trouble, "pod %s: %s", s.pod.Name, s.pod.Message)
	}
}

// checkDaemonSet runs the checks in order, up to the first that fails.
func checkDaemonSet(snapshot Snapshot, required Required, need need) result {
	s := newSubject(&snapshot, required, need)
	r := result{Finding: Finding{Subject: "DaemonSet " + required.Key.String()}, subject: s, unseen: !required.Known}
	if s.skipped() {
		r.skipped, r.Message = true, "not waited for: "+s.fit.String()
		return r
	}
	served := s.served()
	for _, c := range checks {
		if c.only != nil && !c.only(s) {
			continue
		}
		if !served {
			r.Message = c.unless(s)
		}
		if r.Message != "" {
			r.Failed, r.Reason, r.phase = c.fact, c.reason, c.phase
			break
		}
		r.Held = append(r.Held, c.fact)
	}
	return r
}
