package untaint

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// Outage is an open node whose required pod has been down for long, or that is due to be gated again.
type Outage struct {
	Node    string    `json:"node"`
	Since   time.Time `json:"since"`
	Reason  Reason    `json:"reason"`
	Message string    `json:"message"`
	// Spared says why the node is not gated again. It is empty while that is under way.
	Spared Spared `json:"spared,omitempty"`
}

// Spared is why a node with an outage stays open.
type Spared string

// The reasons to spare a node.
const (
	SparedOff       Spared = "RegateOff"
	SparedDryRun    Spared = "DryRun"
	SparedBypass    Spared = "Bypass"
	SparedByHand    Spared = "OpenedByHand"
	SparedRollout   Spared = "Rollout"
	SparedLockedOut Spared = "WouldNotReopen"
	SparedLimit     Spared = "MaxNodes"
	SparedRefused   Spared = "Refused"
)

var sparedMeanings = map[Spared]string{
	SparedOff:       "gate.regate.afterUnready is not in force",
	SparedDryRun:    "gate.dryRun is set",
	SparedBypass:    "the gate is bypassed",
	SparedByHand:    "a person opened it, which holds until its required pods are Ready",
	SparedRollout:   "a rollout of ours is under way, or has replaced the pod and none has been Ready since; cordon the node if that lasts",
	SparedLockedOut: "it could not open again, as a required DaemonSet is missing, unreadable or unable to run there, or the node never passed its other checks",
	SparedLimit:     "gate.regate.maxNodes nodes are gated already",
	SparedRefused:   "the apiserver refuses the taint; set allowRegate in the chart",
}

// Meaning says it in words.
func (s Spared) Meaning() string { return sparedMeanings[s] }

func regates(settings config.Regate, cause view.RegateCause) bool {
	return cause == view.AfterReboot && settings.AfterReboot || cause == view.AfterUnready && settings.AfterUnready.Duration > 0
}

// regateSwitchedOff reports whether the ConfigMap no longer asks for a gate that we put back. A
// node that has rebooted since counts as gated for that too. Only open nodes are ever [Spared].
func regateSwitchedOff(snapshot Snapshot) bool {
	settings, node := cmp.Or(snapshot.Gate.Regate, snapshot.AcceptedRegate), snapshot.Node
	return node.Marks.Regated != "" && !regates(settings, node.Marks.Regated) && !gatesReboot(settings, node, node.Marks)
}

// gatesReboot reports whether afterReboot applies to the node, which last passed in an earlier boot.
func gatesReboot(settings config.Regate, node *view.Node, marks view.Marks) bool {
	return settings.AfterReboot && hasRebooted(node) && marks.BootID != "" && marks.BootID != node.Status.NodeInfo.BootID
}

// downtime is one stretch in which a check fails on an open node.
type downtime struct {
	since time.Time
	// replaced is set once the node has had a pod that we put in place of another, and that has not
	// been Ready. That pod may not last: after a late hand-over the built-in controller's can stay instead.
	replaced bool
}

func (d downtime) byRollout(failure result) bool {
	return d.replaced || failure.subject != nil && failure.subject.inRollout()
}

// review is where an open node stands.
type review struct {
	// down has the checks that fail, by their subject.
	down   map[string]downtime
	outage *Outage
	// regate is set if the node should get the gate again, as far as the limit allows.
	regate view.RegateCause
	// marks are those that it should have otherwise.
	marks view.Marks
	// due is when time alone changes the review, or zero.
	due time.Time
}

// reviewOpen judges a node without the gate. Down is that of the last review.
func reviewOpen(snapshot Snapshot, down map[string]downtime) review {
	all := runChecks(snapshot)
	r := review{marks: marksWhileOpen(snapshot, all), down: map[string]downtime{}}
	follow := func(failure result) downtime {
		d := down[failure.Subject]
		d.since, d.replaced = cmp.Or(d.since, snapshot.Now), d.replaced || failure.subject != nil && failure.subject.awaitsReplacement()
		r.down[failure.Subject] = d
		return d
	}
	node, settings := snapshot.Node, snapshot.Gate.Regate
	if first := all.first(); gatesReboot(settings, node, r.marks) && first != nil && !node.Silent && !snapshot.loading() {
		d, spared := follow(*first), spares(snapshot, all, r.marks)
		// A reboot that we did not see may be long past, and no cause of this failure.
		if spared == "" && node.Reboot.Seen.IsZero() && !node.Dead && d.byRollout(*first) {
			spared = SparedRollout
		}
		r.note(snapshot, *first, d.since, view.AfterReboot, spared)
	}
	// Kubernetes keeps pods off a node that is not Ready, and its pods' status says little.
	if node.Dead {
		return r
	}
	_, readiness := timeouts(snapshot)
	long := cmp.Or(settings.AfterUnready.Duration, readiness)
	for _, failure := range all {
		if !failure.podIsDown() {
			continue
		}
		d := follow(failure)
		if snapshot.Now.Before(d.since.Add(long)) {
			r.due = view.Sooner(r.due, d.since.Add(long))
			continue
		}
		spared := spares(snapshot, all, r.marks)
		switch {
		case !regates(settings, view.AfterUnready):
			spared = SparedOff
		case spared == "" && d.byRollout(failure):
			spared = SparedRollout
		}
		r.note(snapshot, failure, d.since, view.AfterUnready, spared)
	}
	return r
}

// podIsDown reports whether the node lacks a Ready pod that it should have. A taint that
// the pod does not tolerate is no news on a node that never had the gate.
func (r result) podIsDown() bool {
	s := r.subject
	return s != nil && r.fails() && (s.meant() || r.Reason == DaemonSetMissing || r.Reason == UntoleratedTaint && s.node.Marks.Passed())
}

// note keeps the first outage, unless only a later one gates the node.
func (r *review) note(snapshot Snapshot, failure result, since time.Time, cause view.RegateCause, spared Spared) {
	if r.outage != nil && (r.regate != "" || spared != "") {
		return
	}
	r.outage = &Outage{Node: snapshot.Node.Name, Since: since, Reason: failure.Reason, Message: failure.Subject + ": " + failure.Message, Spared: spared}
	if spared == "" {
		r.regate = cause
	}
}

func marksWhileOpen(snapshot Snapshot, all results) view.Marks {
	marks, boot := snapshot.Node.Marks, snapshot.Node.Status.NodeInfo.BootID
	// Somebody has removed the taint that we put back, which counts as `gate open`.
	if marks.Regated != "" {
		marks.Regated, marks.Suspended = "", true
	}
	if marks.Suspended && !all.some(func(r result) bool { return r.subject != nil && r.fails() }) {
		marks.Suspended = false
		// The reboot is dealt with. But a node that has never passed has not done so by having its pods.
		if marks.BootID != "" {
			marks.BootID = boot
		}
	}
	// A node that passes every check needs no gate for this boot, whether or not it ever had one.
	if (marks.BootID != "" || snapshot.Gate.Regate.On() && len(all) > 0) && all.first() == nil {
		marks.BootID = cmp.Or(boot, marks.BootID)
	}
	return marks
}

// spares says why the node must stay open whatever is wrong with it, if it must.
func spares(snapshot Snapshot, all results, marks view.Marks) Spared {
	switch taint := gateFor(snapshot.Gate, marks); {
	case snapshot.Gate.DryRun:
		return SparedDryRun
	case snapshot.bypassed():
		return SparedBypass
	case marks.Suspended:
		return SparedByHand
	case all.some(func(r result) bool { return r.subject != nil && !r.skipped && r.subject.lockedOutBy(taint) }):
		return SparedLockedOut
	// It may never have had the driver, condition or resource that it would wait for.
	case marks.BootID == "" && all.some(func(r result) bool { return r.subject == nil && r.fails() }):
		return SparedLockedOut
	default:
		return ""
	}
}

// gateFor is the taint to put back: with the value that the node had, as other DaemonSets may tolerate only that.
func gateFor(gate config.Gate, marks view.Marks) corev1.Taint {
	taint := gate.Taint
	if key, value, _ := strings.Cut(marks.Taint, "="); key == taint.Key {
		taint.Value = value
	}
	return taint
}

// lockedOutBy reports whether the DaemonSet could not be seen to serve the node again, once that had the taint.
func (s *subject) lockedOutBy(gate corev1.Taint) bool {
	return !s.meant() && !s.served() || s.Foreign && !s.Constraints.Tolerates(&gate)
}

func wasReady(pod *view.Pod) bool { return pod.WasReady || pod.SeenReady }

// awaitsReplacement reports whether a pod that we put in place of another has yet to be Ready.
func (s *subject) awaitsReplacement() bool {
	return slices.ContainsFunc(s.pods, func(pod *view.Pod) bool { return pod.Origin != nil && !wasReady(pod) })
}

// inRollout reports whether a rollout that is under way may be why the node lacks a Ready
// pod. Only a pod that has worked, and that the rollout has left alone, fails by itself.
func (s *subject) inRollout() bool {
	pod := s.pod
	return !s.RollingSince.IsZero() && (pod == nil || pod.Terminating() || !wasReady(pod) || pod.Origin != nil && !pod.Origin.Attempt.Before(s.RollingSince))
}
