package plan

import (
	"cmp"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

func (p *planner) surges() bool { return config.Surges(p.Strategy) }

// fallsBack reports whether a surge rollout goes on without surge on this node.
func (p *planner) fallsBack(s *spot) bool {
	if !p.surges() || p.Rollout.SurgeFallback != config.FallbackReplace {
		return false
	}
	_, hostPort := scheduling.HostPort(&p.target.Template.Spec)
	return hostPort || s.memo.Replace.Setback == NoRoom
}

// scale turns a number or a percentage into nodes. Input has been validated.
func scale(amount *intstr.IntOrString, of int, roundUp bool) int {
	n, _ := intstr.GetScaledValueFromIntOrPercent(amount, of, roundUp)
	return n
}

// budget is how many nodes may be counted at once.
func (p *planner) budget(f *fleet) int {
	switch rolling := p.Strategy.RollingUpdate; {
	case p.surges():
		return max(1, scale(rolling.MaxSurge, f.desired, true))
	case rolling != nil && rolling.MaxUnavailable != nil:
		return max(1, scale(rolling.MaxUnavailable, f.desired, true))
	default:
		return 1
	}
}

func (p *planner) mayRoll(f *fleet) bool {
	return !p.onDelete() && !p.Record.Paused && !p.Record.Halted() && p.Stored.Proven &&
		(p.candidate == nil || p.shrinkage(f) == "")
}

// roll starts as many replacements as the budget and the canary allow.
func (p *planner) roll(f *fleet) {
	queue, wanted := p.queue(f), len(f.spots)
	if p.candidate != nil {
		c := p.canary(f)
		queue, wanted = c.choices, c.wanted-len(c.nodes)
	}
	budget, counted := p.budget(f), f.counted
	begun := count(f.by[replacing], func(s *spot) bool { return s.counted })
	down := count(f.spots, func(s *spot) bool { return s.counted && !s.surging })

	var picked []*spot
	var purposes []Purpose
	for _, s := range queue {
		if len(picked) >= wanted {
			break
		}
		purpose := p.method(s)
		switch {
		case !p.due(s, purpose):
			// Another node must not be harmed while this one, already harmed, waits for its turn.
			if p.candidate != nil && (s.counted || p.retried(s)) {
				wanted--
			}
			continue
		case purpose == Mend:
		case purpose == Replace && p.surges() && down > 0:
			continue
		// It is down already, though perhaps only for a moment.
		case s.counted && begun < budget && (!s.pod.Ready || counted <= budget):
			begun++
		case s.pod.Ready && counted < budget:
			counted, begun = counted+1, begun+1
		default:
			continue
		}
		if purpose == Replace {
			down++
		}
		picked, purposes = append(picked, s), append(purposes, purpose)
	}

	if slices.ContainsFunc(picked, func(s *spot) bool { return s.joined }) {
		record := p.Record
		record.Horizon = f.newest
		p.plan.Record = &record
		return
	}
	for i, s := range picked {
		p.replace(s, purposes[i])
	}
	if p.candidate == nil {
		p.drop(f)
	}
}

// queue lists the nodes with an old pod, in the order in which to replace them.
func (p *planner) queue(f *fleet) []*spot {
	queue := slices.Clone(f.by[outdated])
	for _, s := range f.by[skipped] {
		if s.note.Reason == Reason(NoRoom) || s.note.Reason == Reason(Rejected) {
			queue = append(queue, s)
		}
	}
	slices.SortStableFunc(queue, func(a, b *spot) int { return cmp.Compare(p.rank(a), p.rank(b)) })
	return queue
}

// rank puts first the nodes that have least to lose, and last those where a
// new pod is least likely to tell us anything.
func (p *planner) rank(s *spot) int {
	switch {
	case s.memo.Replace.Setback != NoSetback:
		return 5
	case s.counted && (!s.gated || p.broken(s)), p.retried(s):
		return 0
	case !s.pod.Ready:
		return 4
	case s.gated:
		return 3
	case s.joined:
		return 2
	default:
		return 1
	}
}

// retried reports whether the node has had a canary that ended. The next goes
// there too, or such a release would take the pod from one node after another.
func (p *planner) retried(s *spot) bool {
	return p.candidate != nil && s.memo.Replace.Count > 0 && s.memo.Replace.Setback == NoSetback
}

// broken gives the pod of a node that has just returned its time too.
func (p *planner) broken(s *spot) bool {
	return !s.pod.Ready && p.reached(view.Latest(s.memo.Down, s.Node.Changed).Add(brokenAfter))
}

func (p *planner) method(s *spot) Purpose {
	switch {
	case p.broken(s):
		return Mend
	case p.surges() && !p.fallsBack(s):
		return Surge
	default:
		return Replace
	}
}

// due reports whether anything but the budget keeps a node from being replaced now.
func (p *planner) due(s *spot, purpose Purpose) bool {
	tries := s.memo.Replace
	_, hashed := s.pod.Labels[appsv1.ControllerRevisionHashLabelKey]
	switch {
	case !p.free(s) || len(s.extra)+len(s.unclaimed) > 0:
		return false
	// The pod's ControllerRevision may be on its way to our cache.
	case hashed && p.revisionOf(s.pod) == nil && !p.reached(s.pod.CreationTimestamp.Add(brokenAfter)):
		return false
	case (purpose == Surge || p.candidate != nil) && p.Stored.Holder == "":
		return false
	// Whoever fills the node must not do so from the old template.
	case purpose != Surge && p.candidate == nil && !p.Stored.Observed:
		return false
	case purpose == Replace && tries.Setback == NoRoom && tries.Count == 1 && p.fallsBack(s):
		return true
	default:
		return p.reached(tries.Next)
	}
}

func (p *planner) replace(s *spot, purpose Purpose) {
	stop, why := remove(s.pod), "the pod is outdated"
	if !s.pod.Ready {
		stop, why = removeFailing(s.pod), "the pod is outdated and not Ready"
	}
	if p.candidate != nil {
		why = "canary"
	}
	held := p.newPod(Create, p.target)
	held.Held = true
	switch {
	case purpose == Surge:
		p.start(s, purpose, why, held)
	// Left empty, the node would get the proven revision again.
	case p.candidate != nil:
		held.Waits = true
		p.start(s, purpose, why, held, stop, Step{Op: HandOver})
	default:
		p.start(s, purpose, why, p.newPod(DryRun, p.target), stop)
	}
}

// drop deletes the old pods of nodes that the new template does not tolerate:
// an available one only while more pods are available than can be expected.
func (p *planner) drop(f *fleet) {
	spare := 0
	for _, s := range f.spots {
		switch serves := (p.available(s, s.pod) || p.available(s, s.held)) && (s.Busy == Idle || s.Busy == Surge); {
		case s.standing == dropping && serves:
			spare++
		case !serves && !s.Node.Dead && (s.standing == outdated || s.standing == replacing || s.standing == starting):
			spare--
		}
	}
	for _, s := range f.by[dropping] {
		switch {
		case !p.free(s):
		case !s.pod.Ready || s.Node.Dead:
			p.start(s, Drop, s.fit.String(), removeFailing(s.pod))
		case spare > 0 && p.available(s, s.pod):
			spare--
			p.start(s, Drop, s.fit.String(), remove(s.pod))
		}
	}
}

func count(spots []*spot, matches func(*spot) bool) int {
	n := 0
	for _, s := range spots {
		if matches(s) {
			n++
		}
	}
	return n
}
