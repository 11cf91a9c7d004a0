package plan

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// advance returns the record's next state, or nil if it stays as it is.
func (p *planner) advance(f *fleet) *Record {
	r, now := p.Record, p.Now
	if answered := p.answer(); answered != nil {
		return answered
	}
	if paused := p.Rollout.Paused || p.Stored.Paused; paused != r.Paused {
		r.Paused, r.Clock = paused, now
		return &r
	}
	// The nodes that are there at the start of an attempt are not newly joined.
	if !r.Settled && slices.ContainsFunc(f.spots, func(s *spot) bool { return s.joined && !s.Node.CreationTimestamp.After(r.Since) }) {
		r.Horizon = f.newest
		return &r
	}
	if r.Halted() {
		if p.Rollout.OnFailure == config.FailureRollback {
			return new(r.rollBack(r.Failure.Message, now))
		}
		return nil
	}
	if p.candidate != nil {
		if why := p.promotion(f); why != "" {
			return new(r.promote(why, now))
		}
	}
	if why := p.failure(f); why != "" && r.Reversible() {
		if p.Rollout.OnFailure == config.FailurePause {
			return new(r.halt(why, now))
		}
		return new(r.rollBack(why, now))
	}
	switch {
	case p.candidate != nil || !p.Stored.Proven:
	case !r.Settled && (p.onDelete() || p.done(f)):
		return new(r.settle(p.onDelete(), now))
	case r.Settled && p.onDelete() && !r.OnDelete:
		return new(r.settle(true, now))
	case r.Settled && !p.onDelete() && (r.OnDelete || slices.ContainsFunc(f.by[outdated], p.catchesUp)):
		return new(r.attempt(now))
	}
	return nil
}

// catchesUp reports whether a node is reason to take a settled rollout up again.
func (p *planner) catchesUp(s *spot) bool { return !p.Record.Paused && s.memo.Replace.Count == 0 }

// answer acts on a request from a rollout subcommand. Acting twice changes nothing.
func (p *planner) answer() *Record {
	r, request := p.Record, p.Stored.Request
	switch {
	case request.Revision != r.Desired.ID:
	case request.Verb == Promote && r.Desired.ID != r.Proven.ID:
		return new(r.promote("by rollout promote", p.Now))
	case request.Verb == Abort && r.Reversible():
		return new(r.rollBack("aborted by rollout abort", p.Now))
	case (request.Verb == Resume || request.Verb == Promote) && r.Halted():
		r.Failure, r.Clock = nil, p.Now
		return &r
	}
	return nil
}

// done reports whether every node that can take the proven revision has.
func (p *planner) done(f *fleet) bool {
	awaited := func(s *spot) bool { return !s.Node.Dead }
	patching := func(s *spot) bool { return p.compare(p.revisionOf(s.pod), p.target) == patchable }
	if len(f.by[outdated])+len(f.by[starting])+len(f.by[dropping]) > 0 ||
		slices.ContainsFunc(f.by[replacing], awaited) || slices.ContainsFunc(f.by[updated], patching) {
		return false
	}
	// A release that runs nowhere is not rolled out, whatever each node's excuse.
	return len(f.by[updated]) > 0 || len(f.by[skipped])+len(f.by[replacing]) == 0
}

// failure says why the release has failed, if a pod of it has on a Ready node.
func (p *planner) failure(f *fleet) string {
	if p.Record.Paused || p.Record.Settled || p.onDelete() {
		return ""
	}
	for _, s := range f.spots {
		since, failing := p.failingSince(s, f)
		if !failing {
			continue
		}
		if p.reached(view.Latest(since, p.Record.Clock, s.Node.Changed).Add(p.patience())) {
			note := p.diagnose(s)
			if s.standing == updated {
				note.Message = "the pod did not stay Ready, with no restart, for canarySoak"
			}
			return fmt.Sprintf("revision %s failed on node %s within the progress deadline of %s: %s",
				p.target.ID, s.Name, p.Rollout.ProgressDeadline.Duration, note.Message)
		}
	}
	return ""
}

// patience is how long a new pod has to prove itself.
func (p *planner) patience() time.Duration {
	return p.Rollout.ProgressDeadline.Duration + p.MinReady + p.canaryTime()
}

// failingSince is when the release began to be in trouble on a node.
func (p *planner) failingSince(s *spot, f *fleet) (time.Time, bool) {
	tries, pod := s.memo.Replace, cmp.Or(s.held, s.pod)
	switch {
	case s.Node.Dead || s.Busy != Idle:
	case !s.tried:
		ended := slices.ContainsFunc(s.ended, func(pod *view.Pod) bool { return p.runs(pod, p.target) })
		// One node's kubelet may be at fault, but not every one's.
		rejected := tries.Setback == Rejected && len(f.by[updated])+len(f.by[outdated]) == 0
		// A canary that ends is replaced by a proven pod, and so tried over and over.
		churns := p.candidate != nil && tries.Count > 2 && tries.Setback == NoSetback
		if tries.Setback == Refused || rejected || churns {
			return tries.First, true
		}
		return s.memo.Down, s.counted && (ended || s.pod == nil && s.memo.Fill.Setback == Refused && p.candidate == nil)
	case pod.Waits || !p.runs(pod, p.target):
	case p.candidate != nil:
		return pod.CreationTimestamp.Time, !p.soaked(s)
	case !s.counted || s.held != nil && tries.Setback == NoRoom && !pod.Bound:
	// A crash loop may pass through Ready, which must not wind the clock back.
	case s.held != nil || pod.Trouble == view.CrashLooping:
		return pod.CreationTimestamp.Time, true
	case !pod.Ready:
		return s.memo.Down, true
	}
	return time.Time{}, false
}
