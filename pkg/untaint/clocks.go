package untaint

import (
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// clocks work out when a node times out. Every start is at or after the moment
// that it stands for, so no timeout is early, also after a restart of ours.
type clocks struct {
	scheduling, readiness time.Duration
	gated                 time.Time

	required time.Time // since when the newest DaemonSet has been required
	absent   time.Time // the earliest scheduling clock; zero if every pod is on the node
	started  time.Time // the latest start of a pod
	// unstarted pods have no readiness clock yet.
	unstarted bool
}

func newClocks(snapshot Snapshot) *clocks {
	node, gate := snapshot.Node, snapshot.Gate
	gated := view.Latest(view.EndOfSecond(node.CreationTimestamp.Time), node.TaintedLate[gate.Taint.Key])
	return &clocks{scheduling: gate.SchedulingTimeout.Duration, readiness: gate.ReadinessTimeout.Duration, gated: gated, required: gated}
}

func (c *clocks) observe(s subject, absent bool) {
	since := view.Latest(c.gated, s.Since)
	c.required = view.Latest(c.required, since)
	switch {
	// The node has had a pod.
	case absent && s.replacing:
		c.unstarted = true
	case absent && (c.absent.IsZero() || since.Before(c.absent)):
		c.absent = since
	case absent:
	case s.pod == nil || s.pod.Started.IsZero():
		c.unstarted = true
	default:
		c.started = view.Latest(c.started, view.EndOfSecond(s.pod.Started))
	}
}

func (c *clocks) deadline() time.Time {
	if !c.absent.IsZero() {
		return c.absent.Add(c.scheduling)
	}
	// Pods that are recreated cannot put the deadline off for ever.
	last := c.required.Add(c.scheduling + c.readiness)
	if deadline := view.Latest(c.required, c.started).Add(c.readiness); !c.unstarted && deadline.Before(last) {
		return deadline
	}
	return last
}
