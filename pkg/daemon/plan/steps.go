package plan

// This file takes a candidate through rollout.steps. The record has the current step,
// so neither a restart nor a new label value makes two run at once. A step goes:
//
//	entered -> begun -> soaking -> [passed -> approved] -> done

import (
	"cmp"
	"slices"
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// step is where the current step stands.
type step struct {
	trial
	config.Step
	// index is its place in rollout.steps, or -1 if an edit has removed it or changed its nodes.
	index int
	// selected are the nodes that it selects, and members are those of them that existed when it began.
	selected, members []*nodeState
	// asked is how many members its settings ask for. The candidate works on some, and others are doubtful.
	asked, working, doubtful int
	// empty is set if it selects no usable node. It then givesWay if it is a value of a `by` that has others.
	empty, givesWay bool
}

// valueOf is the node's value for a step's `by`, or empty if the step has none.
func valueOf(spec config.Step, n *nodeState) string {
	if spec.By == "" {
		return ""
	}
	return cmp.Or(n.Node.Labels[spec.By], unlabelled)
}

func selects(spec config.Step, value string, n *nodeState) bool {
	return n.fit.Start && n.progress != notMeant && spec.Selector.Matches(n.Node.Labels) && valueOf(spec, n) == value
}

func (p *planner) assessStep(f *fleet) *step {
	at := p.Record.Steps
	s := &step{trial: trial{name: at.Current.Name}, index: slices.Index(stepKeys(p.staging.Steps), at.Current.Key)}
	if s.index < 0 {
		return s
	}
	s.Step = p.staging.Steps[s.index]
	isSelected := func(n *nodeState) bool { return selects(s.Step, at.Current.Value, n) }
	isMember := func(n *nodeState) bool {
		return isSelected(n) && (at.Began.IsZero() || !n.Node.CreationTimestamp.After(at.Began))
	}
	s.selected = filter(f.nodes, isSelected)
	s.members = filter(s.selected, isMember)
	s.nodes, s.asked = filter(s.members, p.onTrial), scale(&s.Nodes, len(s.members), true)
	s.working, s.doubtful = count(s.nodes, (*nodeState).isUpdated), count(s.members, p.doubtful)
	s.choices = p.withinCount(f, s, filter(p.queue(f), func(n *nodeState) bool { return isMember(n) && p.mayTry(n) }))

	// A node that is set aside leaves its place to another. If there is none, the step makes do with fewer.
	s.wanted = min(s.asked, len(s.nodes)+count(s.choices, (*nodeState).isOutdated)+count(s.members, p.soonOutdated))
	if !at.Began.IsZero() && at.PassedAt.IsZero() {
		s.more = s.asked - len(s.nodes)
	}
	if !at.SoakSince.IsZero() {
		s.soakEnd = view.Latest(at.SoakSince, halfUpdatedAt(s.nodes)).Add(s.Soak.Duration)
	}
	if s.empty = !slices.ContainsFunc(s.selected, p.usableInStep); s.empty {
		next, exists := p.nextStep(f, at)
		s.givesWay = !exists || next.StepID != at.Current.StepID
	}
	// The candidate may be why a step has lost its nodes. So it still has its soak, its checks and its approval.
	if !at.EmptySince.IsZero() && (s.givesWay || !at.PassedAt.IsZero()) {
		s.soakEnd = at.EmptySince.Add(s.Soak.Duration)
	}
	return s
}

// withinCount cuts a step's choices. A node that is set aside with a failing pod of the candidate leaves its place
// only to one whose pod works, and to none in an outage. Otherwise the candidate would go to one node after another.
func (p *planner) withinCount(f *fleet, s *step, choices []*nodeState) []*nodeState {
	failing := count(s.members, func(n *nodeState) bool {
		return n.progress == setAside && !n.Node.Dead && p.runs(n.newest(), p.target) && p.found(n, Skipped) == nil
	})
	if failing == 0 {
		return choices
	}
	room := s.asked - len(s.nodes) - failing
	switch {
	// The failing pods may recover with all the others.
	case (p.Record.Outage || f.mostlyBroken) && !f.candidateMends:
		return firstOf(choices, room)
	// A step cannot pass with no node, so it goes on looking for one that the candidate mends.
	case len(s.nodes) == 0:
		room = max(room, 1)
	}
	first := firstOf(choices, room)
	return slices.Concat(first, filter(choices[len(first):], p.usableAsCanary))
}

// halfUpdatedAt is since when half of the updated nodes have had their pod. A soak from before then was one of other pods.
func halfUpdatedAt(nodes []*nodeState) time.Time {
	var created []time.Time
	for _, n := range filter(nodes, (*nodeState).isUpdated) {
		created = append(created, n.pod.CreationTimestamp.Time)
	}
	if len(created) == 0 {
		return time.Time{}
	}
	slices.SortFunc(created, time.Time.Compare)
	return created[(len(created)-1)/2]
}

// doubtful reports whether the node is set aside for a cause that may be the release, or may meet
// every node: it has died or got stuck in its update, or the registry does not give it the images.
func (p *planner) doubtful(n *nodeState) bool {
	noImages := n.note.Reason == Reason(view.PullFailed) || n.note.Reason == ReasonPullDenied
	return n.progress == setAside && (n.cost != free || noImages)
}

// usableInStep reports whether a step that selects the node has anything to do or to wait for there.
func (p *planner) usableInStep(n *nodeState) bool {
	getsPod := n.progress == joining && !n.Node.Dead
	return p.onTrial(n) || n.isOutdated() && p.mayTry(n) || p.soonOutdated(n) || getsPod || p.doubtful(n)
}

// lacksNodes reports whether the step has yet to start on some of its nodes.
func (s *step) lacksNodes() bool { return len(s.nodes) < s.wanted }

// tooDoubtful reports whether the step is short of nodes, and more of them are doubtful than work.
func (s *step) tooDoubtful() bool { return s.working < s.asked && s.doubtful > s.working }

// reached reports whether the candidate is available on the step's nodes.
func (p *planner) reached(s *step) bool {
	return !s.lacksNodes() && s.working > 0 && !s.tooDoubtful() && !slices.ContainsFunc(s.nodes, p.awaited)
}

// nothingAgainst reports whether the step's soak is over and its checks pass, and whether all
// trouble that began before a time has had its verdict, in this step or an earlier one.
func (p *planner) nothingAgainst(f *fleet, before time.Time) bool {
	awaitsVerdict := func(n *nodeState) bool { return p.verdictUnderWay(n, before) }
	return p.soakIsOver(f.trial) && p.checksPass(f) && !slices.ContainsFunc(f.nodes, awaitsVerdict)
}

// endStep returns the record with the current step taken one state further, or nil.
func (p *planner) endStep(f *fleet) *Record {
	r, s := p.Record, f.step
	at := &r.Steps
	switch {
	case s.index < 0:
		return p.leaveEditedStep(f)
	case at.Current != p.nameStep(s.index, at.Current.StepID):
		at.Current = p.nameStep(s.index, at.Current.StepID)
	// It has nodes again, which have yet to be updated.
	case at.AwaitsApproval() && !at.EmptySince.IsZero() && !s.empty:
		at.PassedAt = time.Time{}
	case !at.PassedAt.IsZero():
		if s.Approve && at.AwaitsApproval() || !p.nothingAgainst(f, cmp.Or(at.ApprovedAt, p.Now)) {
			return nil
		}
		return p.finishStep(f)
	case !slices.ContainsFunc(s.members, p.usableInStep):
		return p.leaveEmptyStep(f)
	// Nodes that join while the window is closed still belong to the step.
	case at.Began.IsZero():
		if s.lacksNodes() && !p.inWindow {
			return nil
		}
		at.Began = p.Now
	// Nodes that are down soak nothing.
	case s.tooDoubtful() && !at.SoakSince.IsZero():
		at.SoakSince = time.Time{}
	case !p.reached(s):
		return nil
	case at.SoakSince.IsZero():
		at.SoakSince, at.SoakEnds, at.EmptySince = p.Now, p.Now.Add(s.Soak.Duration), time.Time{}
	case !p.nothingAgainst(f, s.soakEnd):
		return nil
	case s.Approve:
		at.PassedAt = p.Now
	default:
		return p.finishStep(f)
	}
	return &r
}
