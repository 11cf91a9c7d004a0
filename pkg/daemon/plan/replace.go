package plan

import (
	"cmp"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// mayReplace reports whether pods may be replaced at all. Half-replaced ones are finished in any case.
func (p *planner) mayReplace(f *fleet) bool {
	return !p.onDelete() && !p.Record.Paused && !p.Record.Halted() && p.Stored.Proven && p.Stored.Holder != "" &&
		(p.candidate == nil || p.shrinkage(f) == "")
}

// allowance is what one plan has left to spend.
type allowance struct {
	budget budget
	mends  int
	// Pulling stays just ahead of the queue. Nodes that were postponed have their own share, so that they hold up no others.
	firstPulls, repeatedPulls int
}

func (p *planner) newAllowance(f *fleet, queue []*nodeState) *allowance {
	begun := filter(queue, (*nodeState).prePullBegun)
	repeated := count(begun, (*nodeState).wasPostponed)
	return &allowance{budget: f.budget, mends: p.mendsAllowed(f), firstPulls: 2*f.budget.limit - len(begun) + repeated, repeatedPulls: f.budget.limit - repeated}
}

// takePull reports whether the node may have a pre-pull pod now.
func (a *allowance) takePull(n *nodeState) bool {
	switch {
	case n.prePullBegun():
		return true
	case n.wasPostponed():
		a.repeatedPulls--
		return a.repeatedPulls >= 0
	default:
		a.firstPulls--
		return a.firstPulls >= 0
	}
}

// updateNodes starts as many replacements as the stage, the windows and the budget allow.
func (p *planner) updateNodes(f *fleet) {
	queue, wanted := p.queue(f), len(f.nodes)
	if f.trial != nil {
		queue, wanted = f.trial.choices, f.trial.more
	}
	left, kept := p.newAllowance(f, queue), 0
	for _, n := range queue {
		if !p.hasPlace(n, wanted, kept) || !p.inTime(n) {
			continue
		}
		switch place := p.takeTurn(n, f, left); {
		case place == placeTaken:
			wanted--
		case place == placeKept || n.prePullBegun():
			kept++
		}
	}
	if p.candidate == nil {
		p.drop(f)
	} else {
		p.clearAbandoned(f)
	}
}

// hasPlace reports whether a node may have one of the places that are still wanted. Some of those are kept
// for nodes that pull their images first, and those nodes then need a slot in the budget. A node that is out
// of order holds its slot until it is updated, so it may take a kept place. Otherwise each would wait for the other.
func (p *planner) hasPlace(n *nodeState, wanted, kept int) bool {
	if n.cost != free && p.outOfOrder(n) {
		return wanted > 0
	}
	return wanted > kept
}

// place is what a node's turn does to the places of a canary or a step.
type place int

const (
	noPlace place = iota
	// placeKept is for a node that pulls its images first.
	placeKept
	placeTaken
)

// takeTurn updates or prepares the node, if it may.
func (p *planner) takeTurn(n *nodeState, f *fleet, left *allowance) place {
	was := p.stateOf(n)
	switch purpose := p.method(n, was); {
	case p.waitsForAnswers(n, purpose):
		return noPlace
	// Another node must not take the place while this one, already harmed, waits for its turn.
	case !p.due(n, was):
		if p.candidate != nil && n.rank == alreadyHarmed {
			return placeTaken
		}
		return noPlace
	case purpose == Mend:
		if left.mends <= 0 {
			return noPlace
		}
		left.mends--
		p.update(n, f, purpose, was)
	case purpose == Replace && p.hasNothingToLose(n, f):
		p.update(n, f, purpose, was)
	case n.pod.Ready && p.needsPrePull(n):
		if !left.takePull(n) {
			return noPlace
		}
		p.startPrePull(n)
		return placeKept
	case left.budget.take(n, purpose):
		p.update(n, f, purpose, was)
	default:
		return noPlace
	}
	return placeTaken
}

// waitsForAnswers reports whether the node's pod is spared because experiments
// have stopped. Nodes that were set aside are still tried, and end the stop if they succeed.
func (p *planner) waitsForAnswers(n *nodeState, purpose Purpose) bool {
	untouched := n.progress == outdated && n.cost == free
	return p.experimentsStopped() && !p.Record.Settled && untouched && purpose != Mend
}

// hasNothingToLose reports whether a node that uses a slot need not wait for
// its turn: its pod is broken, and the target is known to work elsewhere.
func (p *planner) hasNothingToLose(n *nodeState, f *fleet) bool {
	targetWorks := !p.inCanary() && len(f.by[updated]) > 0
	return targetWorks && n.cost == down && p.broken(n)
}

// mendsAllowed is how many failing pods may be replaced outside the budget. Until
// the target is available somewhere, they may be failing in an outage that would
// hide a bad release, so only a few are replaced in each deadline.
func (p *planner) mendsAllowed(f *fleet) int {
	if len(f.by[updated]) > 0 {
		return len(f.nodes)
	}
	return f.budget.limit - count(f.nodes, func(n *nodeState) bool {
		mended := p.thisAttempt(n.origin) && !tookPod(n.origin) && p.runs(n.pod, p.target)
		return n.Busy == Mend || mended && !n.Node.Dead && !p.timers.lasted(n.memo.pod.firstSeen, p.deadline())
	})
}

// stateOf says what the node has to lose.
func (p *planner) stateOf(n *nodeState) view.PodState {
	h := &n.memo.pod
	switch {
	case n.pod == nil:
		return view.WasAbsent
	case n.Node.Dead:
		return view.WasFailing
	case p.owesPod(n) && !p.available(n, n.pod):
		return n.origin.Was
	case n.pod.Ready:
		return view.WasReady
	case p.knownBad(n):
		return view.WasFailing
	case h.wasReady && !p.broken(n):
		return view.WasUnready
	case h.wasReady || n.pod.Trouble != view.NoTrouble || p.Now.Sub(n.pod.CreationTimestamp.Time) > p.deadline():
		return view.WasFailing
	default:
		return view.WasAbsent
	}
}

func (p *planner) method(n *nodeState, was view.PodState) Purpose {
	switch {
	case was == view.WasFailing || was == view.WasAbsent:
		return Mend
	case p.surges() && !p.fallsBack(n) && (n.pod.Ready || !p.owesPod(n)):
		return Surge
	default:
		return Replace
	}
}

// nextTry is when the back-off of the node's last try ends.
func (p *planner) nextTry(n *nodeState) time.Time {
	// A surge that found no room goes on without surge at once.
	if tries := &n.memo.Replace; tries.Setback != NoRoom || tries.quota || !p.fallsBack(n) {
		return tries.Next
	}
	return time.Time{}
}

// due reports whether nothing but the budget keeps a node from being updated now.
func (p *planner) due(n *nodeState, was view.PodState) bool {
	_, hashed := n.pod.Labels[appsv1.ControllerRevisionHashLabelKey]
	switch {
	case !p.mayTouch(n) || n.verdict.action != wait:
		return false
	// The pod's ControllerRevision may be on its way to our cache.
	case hashed && p.revisionOf(n.pod) == nil && !p.timers.passed(n.pod.CreationTimestamp.Add(brokenAfter)):
		return false
	// A pod that is starting gets a moment to do so, which opens its node sooner.
	case was == view.WasAbsent && !p.broken(n):
		return false
	default:
		return p.timers.passed(view.Latest(n.retryAt, p.nextTry(n)))
	}
}

// mayTouch reports whether the node is free of jobs and of stray pods, present or to come.
func (p *planner) mayTouch(n *nodeState) bool {
	return p.idle(n) && len(n.extra)+len(n.unclaimed) == 0 && n.memo.owed == nil && !p.surgeLingers(n)
}

// update gives a node a pod of the target.
func (p *planner) update(n *nodeState, f *fleet, purpose Purpose, was view.PodState) {
	origin := &view.Origin{Why: view.Update, Attempt: p.Record.Since, Was: was, Kept: p.keptBefore(n)}
	origin.InOutage = was == view.WasFailing && f.mostlyBroken && !p.knownBad(n)
	if revision := cmp.Or(p.keptBeforeRejected(n), p.revisionOf(n.pod)); revision != nil {
		origin.Replaced = string(revision.ID)
	}
	for _, driver := range n.CSINode.DriversOn(n.Node) {
		if slices.Contains(p.Drivers, driver) {
			origin.Drivers = append(origin.Drivers, driver)
		}
	}
	// The pod to go back to is the one that we took, and not one of ours that never worked.
	if p.owesPod(n) && !p.available(n, n.pod) {
		origin.Replaced, origin.Kept, origin.Drivers = n.origin.Replaced, n.origin.Kept, n.origin.Drivers
	}
	if p.thisAttempt(n.origin) {
		origin.Restores = n.origin.Restores
	}
	why := "the pod is outdated"
	switch {
	case f.canary != nil:
		why = "canary"
	case f.step != nil:
		why = "step " + string(f.step.name)
	case !n.pod.Ready:
		why = "the pod is outdated and not Ready"
	}
	if purpose == Surge {
		p.start(n, purpose, why, p.heldPod(p.target, origin))
	} else {
		p.replace(n, purpose, why, p.heldPod(p.target, origin))
	}
}

// keptBefore reports whether the node is behind the previous revision because that failed there or did not fit.
func (p *planner) keptBefore(n *nodeState) bool {
	confirmed := slices.ContainsFunc(p.findings[n.Node.UID], func(f Finding) bool { return f.Kind == Confirmed })
	restored := n.pod.Origin != nil && n.pod.Origin.Why == view.Restore
	return (confirmed || restored) && p.previous != nil && !p.runs(n.pod, p.previous)
}

func (p *planner) heldPod(revision *Revision, origin *view.Origin) Step {
	create := p.newPod(Create, revision)
	create.Held, create.Origin = true, origin
	return create
}

// replace puts a new pod in the place of the node's own, without surge. The new
// pod is created first, so no pod is lost for one that admission refuses. It waits
// behind our scheduling gate, which handover.go removes when the old pod is gone.
func (p *planner) replace(n *nodeState, purpose Purpose, why string, create Step) {
	create.Waits = true
	if n.pod == nil {
		p.start(n, purpose, why, create, handOver(nil))
		return
	}
	stop := remove(n.pod)
	if !n.pod.Ready {
		stop = removeFailing(n.pod)
	}
	// An unbound pod is gone at once, and the built-in controller creates another. Of
	// two unbound pods it keeps the older, by timestamps that have whole seconds.
	if !n.pod.Bound && p.Builtin {
		stop.Pause = time.Second
	}
	// Under a full quota the old pod may go first if the new one needs no more, or if
	// it is a failing pod that is being taken back. If the built-in controller is
	// then to fill the node, it must not do so from an older template.
	switch old := p.revisionOf(n.pod); {
	case !p.Stored.Observed:
	// Its template is gone. The node had room in the quota for the proven revision before.
	case old == nil:
		create.Deferrable = p.goesBack(n)
	default:
		goesBack := create.Origin.Why == view.Restore || p.Record.wasRolledBack(old.ID)
		create.Deferrable = create.Revision.demand.WithinQuotaOf(old.demand) || goesBack && !n.memo.pod.working()
	}
	p.start(n, purpose, why, create, stop, handOver(nil))
}

// drop deletes the old pods of nodes that the new template does not tolerate:
// an available one only while more pods are available than can be expected.
func (p *planner) drop(f *fleet) {
	spare := 0
	for _, n := range f.nodes {
		switch serves := (p.available(n, n.pod) || p.available(n, n.held)) && (n.Busy == Idle || n.Busy == Surge); {
		case n.progress == dropping && serves:
			spare++
		case !serves && !n.Node.Dead && (n.progress == outdated || n.progress == updating || n.progress == restoring):
			spare--
		}
	}
	for _, n := range f.by[dropping] {
		switch {
		case !p.idle(n) || !p.inTime(n):
		case !n.pod.Ready || n.Node.Dead:
			p.start(n, Drop, n.fit.String(), removeFailing(n.pod))
		case spare > 0 && p.available(n, n.pod):
			spare--
			p.start(n, Drop, n.fit.String(), remove(n.pod))
		}
	}
}
