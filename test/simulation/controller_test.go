package simulation

// The controller's shell, around the real planner, ledger and gate.

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/untaint"
)

// controller is all that a crash loses.
type controller struct {
	workers map[*daemonSet]*worker
	jobs    []*job
	// wake is the earliest time that a plan or the gate has asked for.
	wake time.Time
}

type worker struct {
	record    plan.Record
	ledger    plan.Ledger
	withdrawn time.Time
	report    plan.Report
}

type job struct {
	plan.Job
	set     *daemonSet
	began   time.Time
	terms   terms
	done    int
	created *view.Pod
	outcome plan.Outcome
}

func (c *controller) hasJobOlderThan(t time.Time) bool {
	return len(c.jobs) > 0 && c.jobs[0].began.Before(t)
}

func (w *world) wakeAt(t time.Time) {
	if c := &w.controller; t.After(w.now) && (!c.wake.After(w.now) || t.Before(c.wake)) {
		c.wake = t
	}
}

func (w *world) restart() {
	w.controller = controller{workers: map[*daemonSet]*worker{}}
	for _, set := range w.sets {
		w.controller.workers[set] = &worker{record: set.record}
	}
	w.nodeLog.catchUpTo(w.now)
	w.podLog.catchUpTo(w.now)
}

// luck is what becomes of a write.
type luck int

const (
	succeed luck = iota
	fail
	loseReply
	crashAfter
)

// send makes a write, and reports whether the controller learns that it went through.
func (w *world) send(l luck, write func()) bool {
	if w.ourWrites++; l != fail {
		write()
	}
	if l != succeed {
		w.note("fault", "%s", [...]string{fail: "the write fails", loseReply: "the reply is lost", crashAfter: "the controller crashes"}[l])
	}
	if l == crashAfter {
		w.restart()
	}
	return l == succeed
}

func (w *world) save(set *daemonSet, record plan.Record, l luck) {
	wk := w.controller.workers[set]
	if n := len(record.History); n > 0 && (len(wk.record.History) == 0 || &record.History[n-1] != &wk.record.History[len(wk.record.History)-1]) {
		entry := record.History[n-1]
		w.note(set.name, "%s", strings.TrimSuffix(fmt.Sprintf("%s %s: %s", entry.Verdict, entry.Revision, entry.Message), ": "))
	}
	w.checkRecord(set, wk.record, record)
	if w.send(l, func() { set.record = record }) {
		wk.record = record
	}
}

// own makes at most one write towards a record and a DaemonSet that match the manifest.
func (w *world) own(set *daemonSet, l luck) bool {
	wk := w.controller.workers[set]
	switch passesGate := w.gate.Placement == config.PlacementBuiltin; {
	case set.stored.ID != wk.record.Proven.ID || set.passesGate != passesGate:
		proven := set.releases[wk.record.Proven.ID]
		w.send(l, func() {
			if set.passesGate && !passesGate {
				wk.withdrawn = w.now
			}
			set.stored, set.passesGate = proven, passesGate
			set.generation++
		})
	case wk.record.Desired.ID != set.manifest.ID:
		w.save(set, wk.record.Propose(set.manifest.Revision, w.now), l)
	default:
		return false
	}
	return true
}

func (w *world) snapshot(set *daemonSet) plan.Snapshot {
	wk := w.controller.workers[set]
	snapshot := plan.Snapshot{
		Now: w.now, Gate: w.gate, Rollout: set.rollout, Strategy: set.strategy(), MinReady: set.minReady,
		Builtin: w.builtin, Record: wk.record, History: set.history, Whole: true,
		Stored: plan.Stored{
			Name: set.name, UID: set.uid(), Created: epoch, Selector: labels.SelectorFromValidatedSet(labels.Set{"app": set.name}),
			Constraints: set.storedConstraints(w.gate), Proven: set.stored.ID == wk.record.Proven.ID,
			Observed: set.observed == set.generation || !w.builtin, Generation: strconv.Itoa(set.generation),
			Holder: set.holder(), Withdrawn: wk.withdrawn, Paused: set.paused, Request: set.request,
		},
	}
	if set.history[set.hash()] != nil {
		snapshot.Stored.Hash = set.hash()
	}
	pods := w.podLog.cached()
	snapshot.Sites = plan.SitesOf(w.nodeLog.cached().objects, pods.objects)
	for _, name := range slices.Sorted(slices.Values(wk.ledger.Nodes())) {
		if !slices.ContainsFunc(snapshot.Sites, func(s plan.Site) bool { return s.Name == name }) {
			snapshot.Sites = append(snapshot.Sites, plan.Site{Name: name})
		}
	}
	for i := range snapshot.Sites {
		wk.ledger.Annotate(&snapshot.Sites[i], pods.version)
	}
	return snapshot
}

// decide plans, and starts the jobs for which there is room.
func (w *world) decide(set *daemonSet, snapshot plan.Snapshot, room int, l luck) bool {
	wk, decided := w.controller.workers[set], plan.Decide(snapshot)
	wk.ledger.Remember(decided)
	w.wakeAt(decided.Next)
	for _, planned := range decided.Jobs[:min(room, len(decided.Jobs))] {
		w.note(set.name, "%s", planned)
		wk.ledger.Begin(planned)
		w.controller.jobs = append(w.controller.jobs, &job{Job: planned, set: set, began: w.now, terms: w.termsOf(set, wk.record)})
	}
	switch {
	case decided.Record != nil:
		w.save(set, *decided.Record, l)
	case snapshot.Whole:
		wk.report, set.request = decided.Report, plan.Request{}
	}
	return decided.Record != nil || len(decided.Jobs) > 0
}

// write makes the next write of a job.
func (w *world) write(index int, l luck) {
	j := w.controller.jobs[index]
	step, went := j.Steps[j.done], false
	if step.Pod == nil {
		step.Pod = j.created
	}
	heard := w.send(l, func() { went = w.apply(j, step) })
	if l == crashAfter {
		return
	}
	// After a lost reply the pod is read back, and a create then counts as made.
	heard = heard || l == loseReply && step.Op == plan.Create
	if j.done++; went && heard && j.done < len(j.Steps) {
		return
	}
	if !heard {
		j.outcome.Refusal = plan.NoSetback
		j.outcome.Tried = j.created != nil
	}
	j.outcome.Failed = (!went || !heard) && j.outcome.Refusal == plan.NoSetback
	w.controller.jobs = slices.Delete(w.controller.jobs, index, index+1)
	w.controller.workers[j.set].ledger.Finish(j.Job, j.outcome, w.now)
}

// apply is the apiserver's side of a write. It reports whether that was taken.
func (w *world) apply(j *job, step plan.Step) bool {
	if step.Revision != nil {
		return w.applyCreate(j, step)
	}
	p, deletes := w.pod(step.Pod.UID), step.Op == plan.Delete || step.Op == plan.Sweep
	switch {
	case step.Op == plan.Sweep && w.node(j.Node) != nil:
		return false
	case p == nil && !deletes, p != nil && step.Exact && p.ResourceVersion != step.Pod.ResourceVersion:
		j.outcome.Changed = append(j.outcome.Changed, step.Pod)
		return false
	case deletes:
		j.outcome.Deleted = append(j.outcome.Deleted, step.Pod)
		if p != nil && step.Op == plan.Sweep {
			w.removePod(p)
		} else if p != nil {
			w.checkDelete(j, p)
			w.deletePod(p)
		}
		return true
	case step.Op == plan.Ungate:
		w.checkAlone(j, p)
	}
	w.changePod(p, func(v *view.Pod) {
		if step.Op == plan.HandOver {
			v.Controller = j.set.asController()
		}
		v.Waits = v.Waits && step.Op != plan.Ungate
		v.Labels, v.Tolerations = maps.Clone(v.Labels), slices.Concat(v.Tolerations, step.Tolerations)
		maps.Copy(v.Labels, step.Labels)
	})
	if id := step.Labels[names.Revision]; id != "" {
		p.release = j.set.releases[plan.RevisionID(id)]
	}
	j.outcome.Version = p.ResourceVersion
	return true
}

func (w *world) applyCreate(j *job, step plan.Step) bool {
	r := j.set.releases[step.Revision.ID]
	if j.outcome.Tried = true; r.flaw == refused {
		j.outcome.Refusal, j.outcome.Message = plan.Refused, "violates PodSecurity"
		return false
	}
	if step.Op == plan.DryRun {
		return true
	}
	p := w.createPod(j.set, r, j.Node, func(v *view.Pod) {
		maps.Copy(v.Labels, step.Labels)
		v.Tolerations, v.Waits, v.Bound = slices.Concat(v.Tolerations, step.Tolerations), step.Waits, step.Bound
		if step.Held {
			v.Controller = view.Controller{Kind: "PodTemplate", Name: names.Holder(j.set.name), UID: j.set.holder()}
		}
	})
	p.ours, j.created, j.outcome.Version = true, p.Pod, p.ResourceVersion
	w.checkCreate(j, p)
	return true
}

const driver = "csi.example.com"

func (w *world) judge(seen *view.Node) untaint.Decision {
	snapshot := untaint.Snapshot{Now: w.now, Gate: w.gate, Node: seen}
	if n := w.node(seen.Name); n != nil && n.registered {
		snapshot.CSINode = &view.CSINode{NodeUID: n.UID, Drivers: []string{driver}}
	}
	pods := slices.DeleteFunc(slices.Clone(w.podLog.cached().objects), func(p *view.Pod) bool { return p.Node != seen.Name })
	for _, set := range w.sets {
		if set.required {
			snapshot.Required = append(snapshot.Required, untaint.Required{
				Key: config.Key{Namespace: "ns", Name: set.name}, Since: set.requiredSince, Known: true, UID: set.uid(), Constraints: set.storedConstraints(w.gate), Pods: pods,
			})
		}
	}
	return untaint.Decide(snapshot)
}

// tendGate is one sync of a node.
func (w *world) tendGate(seen *view.Node, l luck) bool {
	if !w.gate.Closes(&seen.Node) {
		return false
	}
	decision, n := w.judge(seen), w.node(seen.Name)
	w.wakeAt(decision.Deadline)
	if n == nil || n.ResourceVersion != seen.ResourceVersion {
		return false
	}
	if !decision.Open {
		w.checkPrompt(n)
		return false
	}
	w.send(l, func() {
		w.note("gate", "opens %s (%s)", n.Name, decision.Cause)
		w.checkGate(n)
		w.setTaint(n, w.gate.Taint, false)
	})
	return true
}

// settle lets everyone act, with no fault and no lag, until nobody has anything to do now.
func (w *world) settle() {
	for round := 0; w.broken == ""; round++ {
		if round > 2000 {
			w.breaks("Quiet", "the cluster never comes to rest")
		}
		if !w.round() {
			return
		}
	}
}

func (w *world) round() (busy bool) {
	did := func(acted bool) { busy = busy || acted }
	did(len(w.controller.jobs) > 0)
	for len(w.controller.jobs) > 0 {
		w.write(0, succeed)
	}
	for _, set := range w.sets {
		did(w.syncBuiltin(set))
		for w.landBuiltinCreate(set) {
			did(true)
		}
	}
	for _, p := range slices.Clone(w.pods) {
		did(w.tendPod(p))
	}
	w.nodeLog.catchUpTo(w.now)
	w.podLog.catchUpTo(w.now)
	w.controller.wake = time.Time{}
	for _, set := range w.sets {
		did(w.own(set, succeed) || w.decide(set, w.snapshot(set), len(w.pods)+len(w.nodes), succeed))
	}
	for _, seen := range w.nodeLog.cached().objects {
		did(w.tendGate(seen, succeed))
	}
	return busy
}

// pass lets time go by calmly. The controller runs only when it has asked to,
// so a wake-up that it forgets to ask for shows.
func (w *world) pass(d time.Duration, until func() bool) {
	for end := w.now.Add(d); w.broken == ""; {
		if w.settle(); until() {
			return
		}
		for _, p := range w.pods {
			if p.Terminal() && w.builtin {
				w.wakeAt(p.born.Add(time.Second))
			}
		}
		if wake := w.controller.wake; !wake.After(w.now) || wake.After(end) {
			w.advance(end.Sub(w.now))
			return
		}
		w.advance(w.controller.wake.Sub(w.now))
	}
}

func never() bool { return false }
