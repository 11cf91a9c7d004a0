package simulation

// The promises are checked against the truth at each of the controller's
// writes, with no help from the planner's own accounts.

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// evidence is what has truly happened to one DaemonSet.
type evidence struct {
	served    sets.Set[types.UID]       // nodes that have had a Ready pod of their own
	available sets.Set[types.UID]       // pods that have been available
	ran       sets.Set[plan.RevisionID] // revisions that have had a Ready pod
	promoted  sets.Set[plan.RevisionID]
	// harmed nodes lost a Ready pod by our hand, and have had no available one since.
	harmed   sets.Set[string]
	lastHarm job
}

func newEvidence() evidence {
	return evidence{
		served: sets.New[types.UID](), available: sets.New[types.UID](), ran: sets.New[plan.RevisionID](), promoted: sets.New[plan.RevisionID](),
		harmed: sets.New[string](),
	}
}

// terms are the settings under which a job was planned.
type terms struct {
	surge, fallback bool
	unstored        bool // a fresh promotion has yet to reach the DaemonSet
	budget          int
	minReady        time.Duration
	target, proven  *release
}

func (w *world) termsOf(set *daemonSet, record plan.Record) terms {
	budget, _ := intstr.GetScaledValueFromIntOrPercent(&set.budget, max(len(w.nodes), len(w.nodeLog.cached().objects)), true)
	t := terms{surge: set.surge, fallback: set.rollout.SurgeFallback == config.FallbackReplace, budget: max(budget, 1), minReady: set.minReady}
	t.unstored = record.Previous != nil && set.stored.ID != record.Proven.ID && w.now.Sub(record.Clock) < time.Minute
	t.proven, t.target = set.releases[record.Proven.ID], set.releases[cmp.Or(record.Candidate(), record.Proven).ID]
	return t
}

func (w *world) breaks(promise, format string, args ...any) {
	if w.broken == "" {
		w.note("BROKEN", format, args...)
		w.broken = promise + ": " + fmt.Sprintf(format, args...)
	}
}

func (w *world) sawReady(p *pod, n *node) {
	if p.set.ran.Insert(p.release.ID); !p.Predates(n.Node) {
		p.set.served.Insert(n.UID)
	}
}

func (w *world) fits(r *release, n *node) bool {
	return n != nil && r.constraints.Tolerating(w.gate.Toleration()).Check(&n.Node.Node).Start
}

// review brings the evidence up to date. It runs before anything that could erase it.
func (w *world) review() {
	for _, p := range w.pods {
		if p.Serving() && !w.now.Before(p.Changed.Add(p.set.minReady)) {
			p.set.available.Insert(p.UID)
			p.set.harmed.Delete(p.Node)
		}
		// To a new attempt, a pod that is Ready is like any other old pod.
		if p.Serving() && !p.CreationTimestamp.After(w.controller.workers[p.set].record.Since) {
			p.set.harmed.Delete(p.Node)
		}
	}
	for _, set := range w.sets {
		record := w.controller.workers[set].record
		target := set.releases[cmp.Or(record.Candidate(), record.Proven).ID]
		for name := range set.harmed {
			// A node that died after we touched it keeps its slot until the next attempt.
			n := w.node(name)
			if n == nil || n.Dead && (n.Changed.Before(record.Since) || n.has(dedicated.Key)) || !n.Dead && (!w.fits(target, n) || !w.fits(set.releases[record.Proven.ID], n)) {
				set.harmed.Delete(name)
			}
		}
	}
}

func (w *world) checkDelete(j *job, p *pod) {
	w.review()
	set, n := j.set, w.node(j.Node)
	covered := slices.ContainsFunc(w.podsOn(set, j.Node), func(other *pod) bool { return other != p && set.available.Has(other.UID) })
	// Somebody may have deleted the successor since the plan was made.
	if successor := j.Steps[len(j.Steps)-1].Pod; j.handsOver() && successor != nil {
		covered = covered || successor.Ready && !j.began.Before(successor.Changed.Add(j.terms.minReady))
	}
	if !p.Serving() || covered || n == nil || p.Predates(n.Node) || !w.fits(j.terms.target, n) || w.changedSince(n, j.began.Add(-maxLag)) {
		return
	}
	// One of two pods may go, for the other to stay.
	if p.Held(set.name) || j.Purpose == plan.Upkeep && slices.ContainsFunc(w.podsOn(set, j.Node), func(other *pod) bool { return other != p && !other.Waits }) && !j.handsOver() {
		return
	}
	set.harmed.Insert(j.Node)
	// A job that was planned later, under a larger budget, may have overtaken this one.
	if j.began.Before(set.lastHarm.began) {
		j.terms.budget = max(j.terms.budget, set.lastHarm.terms.budget)
	}
	set.lastHarm = *j
	switch {
	case p.release == j.terms.target:
		w.breaks("Harmless", "%s was up to date, and was deleted", p.UID)
	case j.terms.surge && !j.terms.fallback:
		w.breaks("Budget", "a surge of %s left %s without a Ready pod", set.name, j.Node)
	case j.terms.surge && set.harmed.Len() > 1, set.harmed.Len() > j.terms.budget:
		w.breaks("Budget", "%s is not available on %v, and the budget is %d", set.name, sets.List(set.harmed), j.terms.budget)
	}
}

func (j *job) handsOver() bool { return j.Steps[len(j.Steps)-1].Op == plan.HandOver }

// changedSince reports whether the controller may have seen the node otherwise.
func (w *world) changedSince(n *node, t time.Time) bool {
	for _, s := range slices.Backward(w.nodeLog.states) {
		if !slices.Contains(s.objects, n.Node) {
			return true
		}
		if s.at.Before(t) {
			break
		}
	}
	return false
}

func (w *world) checkCreate(j *job, p *pod) {
	w.review()
	if !p.Held(j.set.name) && p.release != j.terms.proven {
		w.breaks("Proven", "the empty node %s got %s", j.Node, p.release.ID)
	}
	if !p.Held(j.set.name) && j.terms.unstored {
		w.breaks("Proven", "the empty node %s got %s before the DaemonSet had it", j.Node, p.release.ID)
	}
	if n := w.node(j.Node); n != nil && !w.fits(p.release, n) && !w.changedSince(n, j.began.Add(-maxLag)) {
		w.breaks("Skip", "%s was made for a node that it does not fit", p.UID)
	}
	if p.Waits {
		return
	}
	if !j.terms.surge || !p.Held(j.set.name) {
		w.checkAlone(j, p)
		return
	}
	var doubled []string
	for _, n := range w.nodes {
		pods := slices.DeleteFunc(w.podsOn(j.set, n.Name), func(p *pod) bool { return p.Terminating() || p.Terminal() || p.Waits })
		if len(pods) > 1 && slices.ContainsFunc(pods, func(p *pod) bool { return p.Held(j.set.name) }) && !n.Dead && !w.changedSince(n, j.began.Add(-maxLag)) {
			doubled = append(doubled, n.Name)
		}
	}
	if len(doubled) > j.terms.budget {
		w.breaks("Budget", "%s has two pods on %v, and maxSurge is %d", j.set.name, doubled, j.terms.budget)
	}
}

func (w *world) checkAlone(j *job, p *pod) {
	for _, other := range w.podsOn(j.set, j.Node) {
		// The built-in controller may make one that no cache could have shown.
		if other != p && !other.Terminal() && !other.Waits && (other.ours || other.born.Before(j.began.Add(-maxLag))) {
			w.breaks("Alone", "%s starts beside %s", p.UID, other.UID)
		}
	}
}

// checkRecord holds a promotion to its reasons.
func (w *world) checkRecord(set *daemonSet, before, after plan.Record) {
	w.review()
	candidate := set.releases[after.Proven.ID]
	if set.promoted.Has(candidate.ID) {
		return
	}
	set.promoted.Insert(candidate.ID)
	running := slices.ContainsFunc(w.pods, func(p *pod) bool {
		n := w.node(p.Node)
		return p.set == set && n != nil && !w.changedSince(n, w.now.Add(-maxLag)) && !p.Held(set.name) && !p.Terminating() && !p.Terminal() &&
			!p.Started.IsZero() && p.Started.Before(w.now.Add(-maxLag-time.Second))
	})
	sameImage := slices.Equal(candidate.Images(), before.Proven.Images())
	if running && !sameImage && !set.ran.Has(candidate.ID) && !set.ranImage(candidate) && set.rollout.CanaryNodes != intstr.FromInt32(0) && set.request.Verb != plan.Promote {
		w.breaks("Proven", "%s was promoted, and no pod of it has been Ready", candidate.ID)
	}
}

// ranImage reports whether a pod that differs at most by tolerations has been Ready.
func (s *daemonSet) ranImage(r *release) bool {
	return slices.ContainsFunc(s.ran.UnsortedList(), func(id plan.RevisionID) bool { return slices.Equal(s.releases[id].Images(), r.Images()) })
}

// awaited lists the DaemonSets that the gate must wait for on a node.
func (w *world) awaited(n *node) []*daemonSet {
	return slices.DeleteFunc(slices.Clone(w.sets), func(set *daemonSet) bool {
		pool := set.stored.Template.Spec.NodeSelector["pool"]
		return !set.required || w.gate.IfIneligible == config.IneligibleSkip && pool != "" && pool != n.Labels["pool"]
	})
}

func (w *world) checkGate(n *node) {
	unserved := slices.DeleteFunc(w.awaited(n), func(set *daemonSet) bool { return set.served.Has(n.UID) })
	since := n.gatedAt
	if len(unserved) > 0 {
		since = view.Latest(since, slices.MinFunc(w.awaited(n), func(a, b *daemonSet) int { return a.requiredSince.Compare(b.requiredSince) }).requiredSince)
	}
	timedOut := w.gate.OnTimeout == config.TimeoutRemove && w.now.Sub(since) >= min(w.gate.SchedulingTimeout.Duration, w.gate.ReadinessTimeout.Duration)
	switch {
	case w.gate.DryRun:
		w.breaks("Gate", "%s was opened in a dry run", n.Name)
	case len(unserved) > 0 && !timedOut:
		w.breaks("Gate", "%s was opened, and %s has never been Ready there", n.Name, unserved[0].name)
	case len(w.gate.CSIDrivers) > 0 && !n.registered && !timedOut:
		w.breaks("Gate", "%s was opened before its driver had registered", n.Name)
	}
}

// checkPrompt is for a node that the gate has just kept closed.
func (w *world) checkPrompt(n *node) {
	unserved := func(set *daemonSet) bool {
		return !slices.ContainsFunc(w.podsOn(set, n.Name), func(p *pod) bool { return p.Serving() && !p.Predates(n.Node) })
	}
	if w.podLog.behind() == 0 && !w.gate.DryRun && !slices.ContainsFunc(w.awaited(n), unserved) && (n.registered || len(w.gate.CSIDrivers) == 0) {
		w.breaks("Prompt", "%s stays gated, though its conditions hold", n.Name)
	}
}

// lagging names a node that could have the manifest's pod and does not, or that is still gated.
func (w *world) lagging() string {
	for _, n := range w.nodes {
		open := !n.Dead
		for _, set := range w.sets {
			if n.Dead || !w.fits(set.manifest, n) {
				open = false
				continue
			}
			pods := w.podsOn(set, n.Name)
			if n.full && set.surge && set.rollout.SurgeFallback == config.FallbackSkip && len(pods) > 0 {
				open = false
			} else if len(pods) != 1 || !pods[0].Serving() || pods[0].Held(set.name) || !slices.Equal(pods[0].release.Images(), set.manifest.Images()) {
				return fmt.Sprintf("%s on %s (%s)", set.name, n.Name, w.controller.workers[set].report.Message)
			}
		}
		if open && n.has(w.gate.Taint.Key) {
			return "the gate of " + n.Name
		}
	}
	return ""
}
