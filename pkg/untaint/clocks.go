package untaint

import (
	"cmp"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// networkWait is the least time that a node gets to bring up its network. It cannot be
// for ever: the network plugin may be waiting for the gate, and then only a timeout helps.
const networkWait = 10 * time.Minute

// clocks work out when a node times out, and go from one decision to the next. Every start is at
// or after the moment that it stands for, so no timeout is early, also after a restart of ours.
type clocks struct {
	// stopped is set while no pod could be placed, or we are replacing one.
	stopped bool
	// restarted is when that last ended, or the node last got something new to wait for. Every clock starts again then.
	restarted time.Time
	// blind is set while a DaemonSet cannot be read. No pod was placed before sighted, when that ended.
	blind   bool
	sighted time.Time
	// awaitsNetwork is since when only the lack of a network has kept a pod off the node. It is zero at other times.
	awaitsNetwork time.Time

	// attainable has each subject that the node waits for, and is false if that has no pod to offer it. It is nil before the first decision.
	attainable map[string]bool
	pods       map[config.Key]podClock
}

// podClock is what we have seen of one DaemonSet's pod on the node.
type podClock struct {
	uid    types.UID
	placed bool
	// lost is when the node last stopped having a pod. Started is when the kubelet took this one on, or zero.
	lost, started time.Time
}

// advance returns the clocks as they are after this snapshot.
func (c clocks) advance(snapshot Snapshot, all results) clocks {
	now, taint := snapshot.Now, passingTaint(snapshot.Node)
	next := clocks{restarted: c.restarted, sighted: c.sighted, attainable: map[string]bool{}, pods: map[config.Key]podClock{}}
	// We cannot tell whether the last change of the rules gave this node more to wait for.
	if c.attainable == nil {
		next.restarted = snapshot.RulesSince
	}
	replacing := false
	for _, r := range all {
		if r.skipped || r.Reason == NodeStarting || r.Reason == NodeUnreachable {
			continue
		}
		s := r.subject
		next.attainable[r.Subject] = s == nil || !s.Known || s.meant()
		if was, had := c.attainable[r.Subject]; c.attainable != nil && (!had || !was && next.attainable[r.Subject]) {
			next.restarted = now
		}
		if s == nil || !s.Known {
			continue
		}
		before, seen := c.pods[s.Key]
		next.pods[s.Key], replacing = before.advance(s, seen, now), replacing || s.beingReplaced()
		// A replacement can come and start between two decisions.
		if seen && s.pod != nil && s.pod.Origin != nil && s.pod.UID != before.uid {
			next.restarted = now
		}
	}

	unplaceable := taint != "" && all.some(result.absent)
	if next.stopped = replacing || unplaceable || labelsMayCome(snapshot, all); c.stopped && !next.stopped {
		next.restarted = now
	}
	if next.blind = all.some(func(r result) bool { return r.unseen }); c.blind && !next.blind {
		next.sighted = now
	}
	if unplaceable && !replacing && slices.Contains(networkTaints, taint) {
		next.awaitsNetwork = cmp.Or(c.awaitsNetwork, now)
	}
	return next
}

func (c podClock) advance(s *subject, seen bool, now time.Time) podClock {
	next := podClock{placed: s.placed(), lost: c.lost}
	if c.placed && !next.placed {
		next.lost = now
	}
	if s.pod == nil {
		return next
	}
	switch next.uid = s.pod.UID; {
	case s.pod.Started.IsZero():
	case c.uid == next.uid && !c.started.IsZero():
		next.started = c.started
	case seen || s.pod.Started.After(now):
		next.started = now
	// The kubelet's clock is all that we have, and can be far behind.
	default:
		next.started = view.EndOfSecond(view.Latest(s.pod.Started, s.pod.CreationTimestamp.Time))
	}
	return next
}

// deadline is zero while no clock runs.
func (c clocks) deadline(snapshot Snapshot, all results) time.Time {
	scheduling, readiness := timeouts(snapshot)
	switch {
	case !c.awaitsNetwork.IsZero():
		return c.awaitsNetwork.Add(max(scheduling, networkWait))
	case c.stopped:
		return time.Time{}
	}
	var awaited results
	required := c.gated(snapshot)
	for _, r := range all {
		if r.subject != nil && !r.skipped {
			awaited, required = append(awaited, r), view.Latest(required, r.subject.Since)
		}
	}
	// Pods that are recreated cannot put the deadline off for ever.
	last := view.Latest(required, c.able(snapshot)).Add(scheduling + readiness)
	if start := c.schedulingStart(snapshot, awaited); !start.IsZero() {
		return view.Sooner(last, start.Add(scheduling))
	}
	if start := c.readinessStart(required, awaited); !start.IsZero() {
		return view.Sooner(last, start.Add(readiness))
	}
	return last
}

// gated is the earliest start of any clock.
func (c clocks) gated(snapshot Snapshot) time.Time {
	node := snapshot.Node
	return view.Latest(view.EndOfSecond(node.CreationTimestamp.Time), node.TaintedLate[snapshot.Gate.Taint.Key], c.restarted)
}

// able is since when the controller has been able to place pods.
func (c clocks) able(snapshot Snapshot) time.Time { return view.Latest(snapshot.Began, c.sighted) }

// schedulingStart is since when some pod has been absent that could have been placed, or zero.
func (c clocks) schedulingStart(snapshot Snapshot, awaited results) (start time.Time) {
	for _, r := range awaited {
		if s := r.subject; s.Known && r.absent() && !s.hasReplacement() {
			start = view.Sooner(start, view.Latest(c.gated(snapshot), c.able(snapshot), s.Since, c.pods[s.Key].lost))
		}
	}
	return start
}

// readinessStart is since when every pod has been running, or zero if one is not.
func (c clocks) readinessStart(required time.Time, awaited results) time.Time {
	start := required
	for _, r := range awaited {
		pod := c.pods[r.subject.Key]
		if !pod.placed || pod.started.IsZero() {
			return time.Time{}
		}
		start = view.Latest(start, pod.started)
	}
	return start
}

// timeouts are the longest of the rules that match the node, or the gate's own where no such rule sets one.
func timeouts(snapshot Snapshot) (scheduling, readiness time.Duration) {
	for _, rule := range snapshot.Gate.RulesFor(&snapshot.Node.Node) {
		scheduling, readiness = max(scheduling, rule.SchedulingTimeout.Duration), max(readiness, rule.ReadinessTimeout.Duration)
	}
	return cmp.Or(scheduling, snapshot.Gate.SchedulingTimeout.Duration), cmp.Or(readiness, snapshot.Gate.ReadinessTimeout.Duration)
}
