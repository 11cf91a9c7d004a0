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
	// stopped is set while no pod could be placed, or we are replacing one. Every clock starts again when that ends, at resumed.
	stopped bool
	resumed time.Time
	// blind is set while a DaemonSet cannot be read. No pod was placed before sighted, when that ended.
	blind   bool
	sighted time.Time
	pods    map[config.Key]podClock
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
	next := clocks{resumed: c.resumed, sighted: c.sighted, pods: map[config.Key]podClock{}}
	next.blind, next.stopped = all.some(func(r result) bool { return r.unseen }), unplaceable(snapshot, all)
	for _, r := range all {
		if s := r.subject; s != nil && s.Known && !r.skipped {
			before, seen := c.pods[s.Key]
			next.pods[s.Key] = before.advance(s, seen, snapshot.Now)
			next.stopped = next.stopped || s.beingReplaced()
			// A replacement can come and start between two decisions.
			if seen && s.pod != nil && s.pod.Origin != nil && s.pod.UID != before.uid {
				next.resumed = snapshot.Now
			}
		}
	}
	if c.stopped && !next.stopped {
		next.resumed = snapshot.Now
	}
	if c.blind && !next.blind {
		next.sighted = snapshot.Now
	}
	return next
}

// unplaceable reports whether the node's own state keeps a pod off it, or hides which pods it needs.
func unplaceable(snapshot Snapshot, all results) bool {
	return passingTaint(snapshot.Node) != "" && (all.some(result.absent) || labelsMatter(snapshot, all))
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
	node := snapshot.Node
	scheduling, readiness := timeouts(snapshot)
	gated := view.Latest(view.EndOfSecond(node.CreationTimestamp.Time), node.TaintedLate[snapshot.Gate.Taint.Key], snapshot.RulesSince, c.resumed)
	// We placed no pod before this.
	able := view.Latest(snapshot.Began, c.sighted)

	required, started, unstarted := gated, time.Time{}, false
	var absent []time.Time
	for _, r := range all {
		s := r.subject
		if s == nil || r.skipped {
			continue
		}
		pod := c.pods[s.Key]
		required = view.Latest(required, s.Since)
		switch {
		case s.Known && r.absent() && !s.hasReplacement():
			absent = append(absent, view.Latest(gated, able, s.Since, pod.lost))
		case !pod.placed || pod.started.IsZero():
			unstarted = true
		default:
			started = view.Latest(started, pod.started)
		}
	}

	// Pods that are recreated cannot put the deadline off for ever.
	last := view.Latest(required, able).Add(scheduling + readiness)
	switch {
	case c.stopped && unplaceable(snapshot, all) && slices.Contains(networkTaints, passingTaint(node)):
		return view.Latest(required, able).Add(max(scheduling, networkWait))
	case c.stopped:
		return time.Time{}
	case len(absent) > 0:
		return sooner(last, slices.MinFunc(absent, time.Time.Compare).Add(scheduling))
	case unstarted:
		return last
	default:
		return sooner(last, view.Latest(required, started).Add(readiness))
	}
}

// timeouts are the longest of the rules that match the node, or the gate's own where no such rule sets one.
func timeouts(snapshot Snapshot) (scheduling, readiness time.Duration) {
	for _, rule := range snapshot.Gate.RulesFor(&snapshot.Node.Node) {
		scheduling, readiness = max(scheduling, rule.SchedulingTimeout.Duration), max(readiness, rule.ReadinessTimeout.Duration)
	}
	return cmp.Or(scheduling, snapshot.Gate.SchedulingTimeout.Duration), cmp.Or(readiness, snapshot.Gate.ReadinessTimeout.Duration)
}

// sooner returns the earlier of two times, where zero means never.
func sooner(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
