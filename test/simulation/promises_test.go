package simulation

// The promises are checked against the truth, at each of the controller's writes.
// Of the controller's own accounts the checks see only what a user sees: its events
// and its conditions. They read neither its state nor its annotations.

import (
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// reaction is how long the controller may go on acting on what was true before.
// It covers a cache that lags, and the requests of one job.
const reaction = 6 * maxDelay

// evidence is what has truly happened to one DaemonSet.
type evidence struct {
	// These are by image. failedOn has the machines where the image's own flaw has shown.
	wasReady, wasStored sets.Set[string]
	failedOn            map[string]sets.Set[string]
	storedAt            time.Time

	// harmed nodes lost a Ready pod by our hand during this attempt, and have had no available one since.
	harmed    sets.Set[string]
	attemptAt time.Time
	// lost are all the nodes that were ever harmed.
	lost sets.Set[string]
	// settings are the manifest's and the rollout's, the latest last.
	settings []settings

	// forgotten nodes were harmed before the controller last stopped.
	forgotten sets.Set[string]
	// goneAt is when a pod last left each node, and heldGoneAt when a held one did.
	goneAt, heldGoneAt map[string]time.Time
	// racedAt is when each node last opened with no time for the built-in controller to see our pod.
	racedAt map[string]time.Time
	// meddledAt is when somebody else last deleted or evicted a pod.
	meddledAt time.Time

	commands sets.Set[plan.Verb]
	// unskipped are the nodes that were skipped until retriedAt.
	skipped, unskipped sets.Set[string]
	retriedAt          time.Time
	phase              plan.Phase // that was last reported
	// rollbacks counts those that nobody asked for.
	attempts, rollbacks int
	// undecidable is set after a long outage of too few pods to tell it from a failure.
	undecidable bool

	steps stepEvidence
	// brought has "NODE IMAGE" for each image that a node has been given a pod of.
	brought sets.Set[string]
}

type settings struct {
	strategy
	release
	rollout config.Rollout
	from    time.Time
}

func newEvidence() evidence {
	return evidence{
		wasReady: sets.New[string](), wasStored: sets.New[string](), failedOn: map[string]sets.Set[string]{},
		harmed: sets.New[string](), lost: sets.New[string](), commands: sets.New[plan.Verb](),
		forgotten: sets.New[string](), skipped: sets.New[string](), goneAt: map[string]time.Time{}, heldGoneAt: map[string]time.Time{},
		racedAt: map[string]time.Time{}, brought: sets.New[string](),
	}
}

func (w *world) breaks(promise, format string, args ...any) {
	if w.broken == "" {
		w.note("BROKEN: "+format, args...)
		w.broken = promise + ": " + fmt.Sprintf(format, args...)
	}
}

func (s *daemonSet) noteSettings() {
	s.settings = append(s.settings, settings{s.strategy, s.release, s.rollout, time.Now()})
}

// possibleSettings are those under which the controller may be acting.
func (w *world) possibleSettings(set *daemonSet) []settings {
	seen := time.Now().Add(-reaction)
	if w.lasts(w.disturbedAt.Add(reaction)) {
		return set.settings
	}
	first := len(set.settings) - 1
	for first > 0 && set.settings[first].from.After(seen) {
		first--
	}
	return set.settings[first:]
}

func (w *world) might(set *daemonSet, holds func(settings) bool) bool {
	return slices.ContainsFunc(w.possibleSettings(set), holds)
}

// budget is the largest that the controller may be going by.
func (w *world) budget(set *daemonSet) int {
	most := 1
	for _, s := range w.possibleSettings(set) {
		n, _ := intstr.GetScaledValueFromIntOrPercent(&s.budget, len(w.nodes)+1, true)
		most = max(most, n)
	}
	return most
}

// noteFailure counts machines, of which several can have one name, one after another.
func (w *world) noteFailure(set *daemonSet, image, node string) {
	machine := node
	if n := w.node(node); n != nil {
		machine = string(n.UID)
	}
	if set.failedOn[image] == nil {
		set.failedOn[image] = sets.New[string]()
	}
	set.failedOn[image].Insert(machine)
}

func (s *daemonSet) noteCommand(verb plan.Verb, node string) {
	s.commands.Insert(verb)
	if verb == plan.Skip {
		s.skipped.Insert(node)
	}
}

// available reports whether a pod has been Ready for as long as the controller might ask.
func (w *world) available(p *pod) bool {
	return p.serving() && w.might(p.set, func(s settings) bool { return time.Since(p.shownSince) >= s.minReady })
}

// notePodState must be called before a pod stops being Ready.
func (s *daemonSet) notePodState(p *pod) {
	if p.serving() && slices.ContainsFunc(s.settings, func(old settings) bool { return time.Since(p.shownSince) >= old.minReady }) {
		p.wasAvailable = true
		s.harmed.Delete(p.node)
	}
}

func (w *world) noteReport(p *pod, n *node) {
	set, flaw := p.set, p.flaw()
	if p.shown == running {
		set.wasReady.Insert(image(p.Pod))
	}
	ownCrash := p.shown == crashing && (flaw == crashes || flaw == late || flaw == picky && n.odd)
	if ownCrash || p.shown == notFound || p.shown == running && flaw == noDriver {
		w.noteFailure(set, image(p.Pod), n.Name)
	}
}

// forgetWhatOnlyMemoryKnew excuses the nodes whose pod no longer shows that we took one.
func (w *world) forgetWhatOnlyMemoryKnew() {
	for _, set := range w.sets {
		for name := range set.harmed {
			set.forgotten.Insert(name)
			// A pod that we put there later cannot bring that back.
			if !slices.ContainsFunc(set.pods[name], (*pod).showsOrigin) {
				set.harmed.Delete(name)
			}
		}
	}
}

// showsOrigin reports whether the pod is one that we put in the place of another, and is not deleted.
func (p *pod) showsOrigin() bool { return (p.waited || p.surged) && p.DeletionTimestamp == nil }

func (w *world) stillHarmed(set *daemonSet) []string {
	return slices.DeleteFunc(sets.List(set.harmed), func(name string) bool {
		n := w.node(name)
		// A node on which no new pod can run uses no budget.
		unfit := n.has(dedicated.Key) || w.lasts(n.changedAt.Add(reaction))
		annotated := slices.ContainsFunc(set.pods[name], (*pod).showsOrigin)
		return unfit || w.seemsSkipped(set, name) || set.forgotten.Has(name) && !annotated || slices.ContainsFunc(set.pods[name], w.available)
	})
}

// seemsSkipped also holds for a moment after a retry, which the controller may not have seen.
func (w *world) seemsSkipped(set *daemonSet, node string) bool {
	return set.skipped.Has(node) || set.unskipped.Has(node) && w.lasts(set.retriedAt.Add(reaction))
}

// checkDelete holds our deletion of a Ready pod to Budget and Harmless.
func (w *world) checkDelete(p *pod) {
	set, n := p.set, w.node(p.node)
	// A pod without its driver is Ready, and does not work.
	if p.flaw() == noDriver && set.name == "csi" && len(w.gate.CSIDrivers) > 0 {
		return
	}
	if !p.serving() || n == nil || p.CreationTimestamp.Before(&n.CreationTimestamp) || w.lasts(n.changedAt.Add(reaction)) {
		return
	}
	if p.held() {
		w.checkWithdrawal(p, n)
		return
	}
	covered := slices.ContainsFunc(set.pods[p.node], func(other *pod) bool {
		justFailed := other.ran && !other.serving() && w.lasts(other.shownSince.Add(maxDelay+reaction))
		return other != p && (other.wasAvailable || justFailed || w.available(other) || !other.held() && other.DeletionTimestamp == nil)
	})
	// Somebody may have deleted the surge pod since the plan was made.
	if covered || w.lasts(set.meddledAt.Add(reaction)) || !w.takes(n, w.stored(set)) || w.lasts(set.storedAt.Add(reaction)) && !w.takes(n, set.manifest) {
		return
	}
	set.notePodState(p)
	if set.lost.Insert(p.node); w.lasts(set.attemptAt.Add(reaction)) && set.attempts > 1 && w.jittery {
		return
	}
	set.harmed.Insert(p.node)
	set.forgotten.Delete(p.node)
	p.doomed = true
	harmed := w.stillHarmed(set)
	plain := w.might(set, func(s settings) bool { return !s.surge })
	fallback := w.might(set, func(s settings) bool { return s.rollout.SurgeFallback == config.FallbackReplace })
	switch {
	case w.upToDate(p):
		w.breaks("Harmless", "%s was up to date, and was deleted", p.label)
	case !plain && !fallback:
		w.breaks("Budget", "a surge of %s left %s without a Ready pod", set.name, p.node)
	case !plain && len(harmed) > 1, len(harmed) > w.budget(set):
		w.breaks("Budget", "%s is not available on %v, and the budget is %d", set.name, harmed, w.budget(set))
	}
}

// upToDate reports whether a sound pod is of the only template that the user has wanted since it was created.
func (w *world) upToDate(p *pod) bool {
	set, stored := p.set, w.stored(p.set)
	last := set.settings[len(set.settings)-1]
	phase, _ := w.phase(set)
	return p.flaw() == sound && !set.restarted && image(p.Pod) == last.image && p.born.After(last.from.Add(reaction)) && p.born.After(set.storedAt.Add(reaction)) &&
		image(p.Pod) == stored.Spec.Template.Spec.Containers[0].Image && phase == plan.PhaseComplete && !set.commands.HasAny(plan.Abort, plan.Undo) && w.storedOnce(set) && len(w.gate.CSIDrivers) == 0
}

// checkWithdrawal is for a Ready held pod that we are about to delete. No budget allows that, if it is all that serves its node.
func (w *world) checkWithdrawal(p *pod, n *node) {
	set := p.set
	justChanged := func(p *pod) bool { return w.lasts(p.shownSince.Add(maxDelay + reaction)) }
	covered := slices.ContainsFunc(set.pods[p.node], func(other *pod) bool { return other != p && (other.serving() || other.ran && justChanged(other)) })
	meddled := w.lasts(set.meddledAt.Add(reaction))
	if !covered && !meddled && !justChanged(p) && w.takes(n, set.manifest) && w.takes(n, w.stored(set)) {
		w.breaks("Budget", "%s is withdrawn, though it is its node's only Ready pod", p.label)
	}
}

// checkCreate holds a pod of ours to Proven, Skip and Budget. It is not yet among the node's pods.
func (w *world) checkCreate(p *pod) {
	set, n := p.set, w.node(p.node)
	if n == nil || w.lasts(n.changedAt.Add(reaction)) && w.jittery {
		return
	}
	stored := w.stored(set).Spec.Template.Spec.Containers[0].Image
	// A replacement may be on its way when the old pod goes by itself.
	empty := len(set.pods[p.node]) == 0 && (!p.held() || !w.lasts(set.goneAt[p.node].Add(reaction)))
	switch start, _ := fits(&p.Spec, n); {
	case !start:
		w.breaks("Skip", "%s was made for a node that it does not fit", p.label)
	case !p.held() && image(p.Pod) != stored && !w.lasts(set.storedAt.Add(reaction)) && !w.lasts(w.disturbedAt.Add(reaction)) && set.wasStored.Len() > 0 && !set.wasStored.Has(image(p.Pod)):
		w.breaks("Proven", "the empty node %s got %s, and the DaemonSet has %s", p.node, image(p.Pod), stored)
	// Under a full quota, a canary is created after the old pod has gone.
	case empty && !set.wasStored.Has(image(p.Pod)) && (!p.held() || !set.quota.wasSet):
		w.breaks("Proven", "the empty node %s got %s, which was never promoted", p.node, image(p.Pod))
	case p.surged:
		w.checkSurge(p)
	}
}

func (w *world) checkSurge(p *pod) {
	set := p.set
	// An experiment takes the place of a surge pod that was within the budget of its time.
	replaces := w.lasts(set.heldGoneAt[p.node].Add(time.Minute)) && set.wasStored.Has(image(p.Pod))
	switch {
	case replaces:
	case !w.might(set, func(s settings) bool { return s.surge }):
		w.breaks("Alone", "%s surges, which its manifest does not allow", p.label)
	default:
		w.checkDoubled(p)
	}
}

// checkDoubled is for a pod that is about to be the second on its node.
func (w *world) checkDoubled(p *pod) {
	set := p.set
	doubled := []string{p.node}
	for _, n := range w.nodes {
		pods := slices.DeleteFunc(slices.Clone(set.pods[n.Name]), func(p *pod) bool { return p.DeletionTimestamp != nil || p.terminal() || p.waits() })
		surges := slices.ContainsFunc(pods, (*pod).held) ||
			slices.ContainsFunc(pods, w.tookOver) && slices.ContainsFunc(pods, func(p *pod) bool { return p.duplicate })
		if n.Name != p.node && len(pods) > 1 && surges && !n.dead && !w.seemsSkipped(set, n.Name) && !w.lasts(n.changedAt.Add(reaction)) {
			doubled = append(doubled, n.Name)
		}
	}
	if len(doubled) > w.budget(set) {
		w.breaks("Budget", "%s has two pods on %v, and maxSurge is %d", set.name, doubled, w.budget(set))
	}
}

// tookOver reports whether we have deleted a pod for this surge pod and handed it over, with nothing in our way since.
func (w *world) tookOver(p *pod) bool {
	undisturbed := p.born.After(w.disturbedAt) && p.born.After(p.set.meddledAt)
	return p.surged && !p.held() && p.DeletionTimestamp == nil && undisturbed
}

// checkBuiltinCreate holds to Budget a pod that a late hand-over of a surge pod has brought about.
func (w *world) checkBuiltinCreate(p *pod) {
	const promisedFor = 3 * time.Second
	n, surge := w.node(p.node), find(p.set.pods[p.node], w.tookOver)
	if n != nil && !n.dead && surge != nil && time.Since(surge.handedOver)+maxDelay < promisedFor {
		p.duplicate = true
		w.checkDoubled(p)
	}
}

// checkDisown is for a pod that is about to lose its owner. The real built-in controller may then take it for its own duplicate.
func (w *world) checkDisown(p *pod) {
	if w.builtin && p.started() {
		w.breaks("Budget", "%s is disowned while it runs", p.label)
	}
}

// checkDuplicate is for a pod that the built-in controller deletes because its node has two.
func (w *world) checkDuplicate(p *pod) {
	if p.serving() && w.tookOver(p) {
		w.breaks("Budget", "the hand-over of %s has cost its node that Ready pod", p.label)
	}
}

// noteOutrun is for a node that we open. Some simulated kubelets start a pod before a watch has told of it.
func (w *world) noteOutrun(n *node) {
	for _, set := range w.sets {
		if slices.ContainsFunc(set.pods[n.Name], func(p *pod) bool { return p.ran && time.Since(p.born) <= maxDelay }) {
			set.racedAt[n.Name] = time.Now()
		}
	}
}

// raced reports whether the pod was created around the time at which an opening of its node outran the built-in controller.
func (p *pod) raced() bool {
	return p.born.Sub(p.set.racedAt[p.node]).Abs() < builtinDelay+reaction
}

// checkAlone is for a pod that is about to be bound.
func (w *world) checkAlone(p *pod) {
	for _, other := range p.set.pods[p.node] {
		if other == p || !other.started() || p.surged || other.surged || !p.ours && !other.ours {
			continue
		}
		// A pod that waited starts only when we let it, so no race excuses that.
		if p.ours != other.ours && !p.waited && p.raced() && other.raced() {
			continue
		}
		w.breaks("Alone", "%s starts beside %s", p.label, other.label)
	}
}

// checkStoredTemplate holds a promotion to its reasons.
func (w *world) checkStoredTemplate(set *daemonSet, before *appsv1.DaemonSet) {
	promoted := w.stored(set).Spec.Template.Spec.Containers[0].Image
	known := set.wasStored.Has(promoted) || set.wasReady.Has(promoted)
	set.wasStored.Insert(promoted)
	set.storedAt = time.Now()
	if before == nil || known || set.commands.Has(plan.Promote) || w.lasts(w.disturbedAt.Add(reaction)) ||
		w.might(set, func(s settings) bool { return s.onDelete || s.rollout.CanaryNodes == intstr.FromInt32(0) }) {
		return
	}
	for _, n := range w.nodes {
		for _, p := range set.pods[n.Name] {
			if p.serving() && !p.held() && time.Since(p.shownSince) > reaction && !p.CreationTimestamp.Before(&n.CreationTimestamp) {
				w.breaks("Proven", "%s was promoted, and no pod of it has been Ready", promoted)
			}
		}
	}
}

// checkEvent holds a rollback to Fair.
func (w *world) checkEvent(set *daemonSet, e told) {
	started := e.reason == string(plan.Started) && !strings.Contains(e.message, "OnDelete")
	if started || e.reason == string(plan.RolledBack) || e.reason == string(plan.Promoted) && strings.Contains(e.message, "by rollout") {
		set.attemptAt = time.Now()
		set.attempts++
		set.harmed.Clear()
	}
	asked := strings.Contains(e.message, "aborted") && set.commands.Has(plan.Abort) || strings.Contains(e.message, "undone") && set.commands.Has(plan.Undo)
	if e.reason != string(plan.RolledBack) || asked {
		return
	}
	set.rollbacks++
	// The event names the revision, and its name starts with its image.
	rejectedImage, _, _ := strings.Cut(w.readable(strings.Fields(e.message)[3]), "-")
	if set.flaws[rejectedImage] == sound && set.restarted && set.failedOn[rejectedImage] == nil {
		rejectedImage = ""
	}
	failures := set.failedOn[rejectedImage].Len()
	if rejectedImage == "" {
		for _, nodes := range set.failedOn {
			failures = max(failures, nodes.Len())
		}
	}
	survives := 0
	if rejectedImage == w.stored(set).Spec.Template.Spec.Containers[0].Image && w.storedOnce(set) {
		survives = len(w.nodes)
		for _, s := range set.settings {
			n, _ := intstr.GetScaledValueFromIntOrPercent(&s.rollout.MaxFailed, count(w.nodes, func(n *node) bool { return w.takes(n, w.stored(set)) })/2, false)
			survives = min(survives, n)
		}
	}
	if failures <= survives && !set.undecidable {
		w.breaks("Fair", "%s was rolled back, and has failed by its own fault on %d nodes: %s", set.name, failures, w.readable(e.message))
	}
}

// storedOnce reports whether the stored image stands for one revision, which is then no candidate.
func (w *world) storedOnce(set *daemonSet) bool {
	stored := w.stored(set).Spec.Template.Spec.Containers[0].Image
	variants := 0
	for _, name := range set.revisionNames {
		if name == stored || strings.HasPrefix(name, stored+"-") {
			variants++
		}
	}
	return variants == 1 && !set.restarted
}

// lacking counts the live nodes that are meant for the stored template, and those of them that have long had no pod of it that is Ready.
func (w *world) lacking(set *daemonSet) (lacking, live int) {
	stored := w.stored(set)
	wanted := stored.Spec.Template.Spec.Containers[0].Image
	for _, n := range w.nodes {
		recent := w.lasts(n.changedAt.Add(reaction))
		if !recent && (n.dead || !w.takes(n, stored) && len(set.pods[n.Name]) == 0) {
			continue
		}
		live++
		served := func(p *pod) bool {
			return image(p.Pod) == wanted && (p.shown == running || p.ran && w.lasts(p.shownSince.Add(reaction)))
		}
		if !recent && w.takes(n, stored) && !slices.ContainsFunc(set.pods[n.Name], served) {
			lacking++
		}
	}
	return lacking, live
}

// checkStatus holds a report of completion to Caught.
func (w *world) checkStatus(set *daemonSet) {
	phase, message := w.phase(set)
	if phase == set.phase {
		return
	}
	w.note("status: %s: %s: %s", set.name, phase, message)
	set.phase = phase
	if phase != plan.PhaseComplete || strings.Contains(message, "OnDelete") || w.lasts(set.meddledAt.Add(reaction)) || w.lasts(w.disturbedAt.Add(reaction)) {
		return
	}
	if lacking, live := w.lacking(set); 2*lacking > live {
		w.breaks("Caught", "%s is reported complete, and %d of %d live nodes lack its pod", set.name, lacking, live)
	}
}
