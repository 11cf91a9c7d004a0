package plan

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// canary is where a candidate's trial stands.
type canary struct {
	nodes   []*spot // that have, or are getting, the candidate
	choices []*spot // that could, best first
	wanted  int
	passed  int
}

func (p *planner) canary(f *fleet) canary {
	var c canary
	for _, s := range f.spots {
		if s.tried {
			c.nodes = append(c.nodes, s)
		}
	}
	c.passed = count(c.nodes, p.soaked)
	c.choices = slices.DeleteFunc(p.queue(f), func(s *spot) bool { return !p.provenOpen.Check(&s.Node.Node).Start })

	// A node that fails by itself would fail a good release, so it is a canary
	// only where there is no other.
	telling := func(s *spot) bool { return s.pod.Ready || s.counted }
	if slices.ContainsFunc(c.choices, telling) || c.passed > 0 {
		c.choices = slices.DeleteFunc(c.choices, func(s *spot) bool { return !telling(s) })
	}
	// Nodes in the midst of something else, such as a rollback, will be choices soon.
	possible := len(c.nodes) + count(c.choices, func(s *spot) bool { return s.standing != skipped }) +
		count(f.by[replacing], func(s *spot) bool { return !s.tried && !s.Node.Dead })
	c.wanted = max(1, min(scale(&p.Rollout.CanaryNodes, f.desired, true), possible))
	return c
}

// soaked reports whether the node's pod has taken over, and has been Ready with no restart for canarySoak.
func (p *planner) soaked(s *spot) bool {
	if s.standing != updated {
		return false
	}
	soak := p.Rollout.CanarySoak.Duration
	return soak == 0 || p.reached(view.EndOfSecond(view.Latest(s.pod.Changed, s.pod.Restarted)).Add(soak))
}

// shrinkage says why the candidate drops too many of today's nodes, if it does.
func (p *planner) shrinkage(f *fleet) string {
	today := count(f.spots, func(s *spot) bool { return s.pod != nil })
	dropped := len(p.dropped(f))
	if dropped <= scale(&p.Rollout.MaxShrink, today, false) {
		return ""
	}
	return fmt.Sprintf("it would take the pod from %d of %d nodes, and maxShrink is %s", dropped, today, p.Rollout.MaxShrink.String())
}

// dropped lists the nodes that have a pod and will have none under the target.
func (p *planner) dropped(f *fleet) []Note {
	var notes []Note
	for _, s := range f.spots {
		if s.standing == dropping || s.pod != nil && !s.fit.Stay {
			notes = append(notes, Note{Node: s.Name, Reason: Reason(s.fit.Reason), Message: s.fit.String()})
		}
	}
	return notes
}

// promotion says why the candidate is to be promoted now, if it is.
func (p *planner) promotion(f *fleet) string {
	running := func(s *spot) bool { return s.pod != nil && s.pod.Phase == corev1.PodRunning }
	switch {
	case p.onDelete():
		return "its manifest says OnDelete"
	case p.Record.Paused:
		return ""
	case p.Record.Previous != nil && p.Record.Previous.ID == p.candidate.ID:
		return "it is the previous revision"
	case p.compare(p.Record.Proven, p.candidate) != differs:
		return "it only adds tolerations"
	// A canary that has not started must not pass for the lack of pods that it caused itself.
	case !slices.ContainsFunc(f.spots, func(s *spot) bool { return running(s) || s.tried || len(s.leaving) > 0 }) && !p.replacedBefore(f):
		return "no pod is running"
	case p.shrinkage(f) != "":
		return ""
	case scale(&p.Rollout.CanaryNodes, 100, true) == 0:
		return "canaryNodes is 0"
	}
	if c := p.canary(f); c.passed >= c.wanted {
		return "its canary passed"
	}
	return ""
}

// replacedBefore reports whether the fleet's lack of running pods may be the
// work of a canary, as on a single node between two tries.
func (p *planner) replacedBefore(f *fleet) bool {
	return slices.ContainsFunc(f.spots, func(s *spot) bool { return !s.memo.Replace.First.IsZero() })
}

// canaryTime is what a canary needs on top of the progress deadline.
func (p *planner) canaryTime() time.Duration {
	if p.candidate == nil {
		return 0
	}
	return p.Rollout.CanarySoak.Duration
}
