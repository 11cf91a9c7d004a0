package daemon

import (
	"context"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/caches"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// scope is what all the parts of one worker share. It never changes.
type scope struct {
	Options
	key     config.Key
	cache   *caches.Namespace
	builtin *detector
	metrics *metrics
}

// worker is the loop that looks after one DaemonSet. It and its parts belong to
// one goroutine, but for the inbox; only jobs and checks run beside it.
type worker struct {
	*scope
	inbox inbox

	owner  *owner
	jobs   *dispatcher
	checks *asker
	status statusWriter
	pacer  pacer

	// snapshotBase is every snapshot but for its time and sites. It is nil while
	// there is no DaemonSet whose pods are ours to touch.
	snapshotBase *plan.Snapshot
}

func newWorker(c *Controller, key config.Key) *worker {
	s := &scope{Options: c.options, key: key, cache: c.options.Caches.Namespace(key.Namespace), builtin: c.builtin, metrics: c.metrics}
	w := &worker{scope: s, inbox: inbox{wake: newSignal()}}
	w.jobs = newDispatcher(s, w.inbox.finish)
	w.checks = &asker{scope: s, done: w.inbox.answer, asking: sets.New[config.Check]()}
	w.owner = newOwner(s, w.jobs.running.Wait)
	w.status = statusWriter{scope: s, object: w.owner.object}
	return w
}

// run returns when ctx ends, or when the DaemonSet has left the input and been handed back.
func (w *worker) run(ctx context.Context) {
	defer w.jobs.stop()
	asking, stopAsking := context.WithCancel(ctx)
	defer w.checks.running.Wait()
	defer stopAsking()
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-w.inbox.wake:
		case <-timer.C:
		}
		mail := w.inbox.take()
		for _, f := range mail.finished {
			w.finish(f)
		}
		for _, answer := range mail.answers {
			w.checks.finish(answer)
			w.wantWhole(time.Now(), true)
		}
		for _, pod := range mail.ended {
			w.jobs.ledger.Ended(pod)
		}
		if w.owner.isDue(mail.set) {
			if gone := w.owner.sync(ctx); gone {
				return
			}
			w.setBase(w.owner.snapshotBase())
		}
		if w.snapshotBase != nil {
			w.syncNodes(ctx, mail.nodes)
			if due(w.pacer.due) {
				w.checks.start(asking, w.syncWhole(ctx))
			}
		}
		timer.Stop()
		if next := w.nextDue(); !next.IsZero() {
			timer.Reset(time.Until(next))
		}
	}
}

func due(t time.Time) bool { return !t.IsZero() && !time.Now().Before(t) }

func (w *worker) nextDue() time.Time {
	if w.snapshotBase == nil {
		return w.owner.due
	}
	return view.Sooner(view.Sooner(w.owner.due, w.pacer.due), w.jobs.nextWaiting())
}

func (w *worker) setBase(base *plan.Snapshot) {
	before := w.snapshotBase
	w.snapshotBase = base
	if base != nil {
		w.wantWhole(time.Now(), before == nil || needsReplan(before, base))
	}
}

// needsReplan reports whether more has changed than the DaemonSet's counts.
func needsReplan(a, b *plan.Snapshot) bool {
	return a.Builtin != b.Builtin || a.Rollout != b.Rollout || a.Gate.Taint != b.Gate.Taint || a.Gate.Placement != b.Gate.Placement ||
		a.Record.Desired != b.Record.Desired || a.TemplateWaits != b.TemplateWaits || a.Stored.UID != b.Stored.UID || a.Stored.Generation != b.Stored.Generation ||
		a.Stored.Hash != b.Stored.Hash || a.Stored.Paused != b.Stored.Paused || a.Stored.Request != b.Stored.Request
}

func (w *worker) wantWhole(at time.Time, urgent bool) {
	w.pacer.want(at, urgent || w.snapshotBase == nil || !w.snapshotBase.Record.Settled)
}

func (w *worker) snapshot(nodes sets.Set[string]) plan.Snapshot {
	snapshot := *w.snapshotBase
	snapshot.Now, snapshot.Sites = time.Now(), make([]plan.Site, len(nodes))
	version := w.cache.Pods.Version()
	for i, name := range nodes.UnsortedList() {
		site := &snapshot.Sites[i]
		site.Name, site.Node, site.Pods = name, w.Caches.Nodes.Get("", name), w.cache.PodsOn(name)
		if len(snapshot.Drivers) > 0 {
			site.CSINode = w.Caches.CSINode(name)
		}
		w.jobs.ledger.Annotate(site, version)
	}
	return snapshot
}

// syncNodes serves the nodes that have changed, and those that wait for room or for their turn.
func (w *worker) syncNodes(ctx context.Context, changed sets.Set[string]) {
	if len(changed) > 0 {
		w.wantWhole(time.Now(), false)
	}
	for _, nodes := range []sets.Set[string]{w.jobs.takeWaiting(), changed} {
		if len(nodes) > 0 {
			w.carryOut(ctx, plan.Decide(w.snapshot(nodes)))
		}
	}
}

// syncWhole plans the whole fleet, and returns the checks that are due.
func (w *worker) syncWhole(ctx context.Context) []plan.Question {
	began := time.Now()
	nodes := sets.New(w.cache.NodesWithPods()...).Insert(w.jobs.ledger.Nodes()...)
	for _, node := range w.Caches.Nodes.List() {
		nodes.Insert(node.Name)
	}
	snapshot := w.snapshot(nodes)
	snapshot.Whole, snapshot.Answers = true, w.checks.answers
	decided := plan.Decide(snapshot)
	w.pacer.done(began, len(nodes))
	w.carryOut(ctx, decided)

	if decided.Record != nil {
		if err := w.owner.records.save(ctx, *decided.Record); err != nil {
			if ctx.Err() == nil {
				klog.FromContext(ctx).Error(err, "Cannot go on with the rollout")
			}
			w.wantWhole(time.Now().Add(time.Second), true)
			return nil
		}
		// Nothing may be planned from the old record.
		w.snapshotBase, w.owner.due = nil, time.Now()
		return nil
	}
	w.owner.requestSeen()
	w.owner.rollbackSeen(&snapshot, decided.RollsBack)
	w.wantWhole(w.status.write(ctx, &snapshot, decided.Report), true)
	if !snapshot.Builtin {
		w.wantWhole(w.owner.history.prune(ctx, snapshot.Sites), true)
	}
	return decided.Questions
}

func (w *worker) carryOut(ctx context.Context, decided plan.Plan) {
	writer := podWriter{
		client: w.Client, daemonSet: w.owner.object.live, holder: w.snapshotBase.Stored.Holder,
		cached: func() *appsv1.DaemonSet { return w.cache.DaemonSets.Get(w.key.Namespace, w.key.Name) },
	}
	w.wantWhole(view.Sooner(decided.Next, w.jobs.start(ctx, decided, writer, w.snapshotBase)), true)
}

func (w *worker) finish(f finished) {
	w.jobs.finish(f, w.owner.object.live)
	w.wantWhole(time.Now(), f.job.Purpose.Rolls())
	if f.outcome.Denied {
		w.owner.podWriteDenied()
	}
}

// pacer says when to plan the whole fleet. That costs time in proportion to the
// fleet, so it is paced: to a tenth of one core during a rollout, and otherwise
// to a share that does not grow with the fleet.
type pacer struct {
	due time.Time // zero if no plan is wanted

	// The last whole plan: when it ended, what it cost and how many nodes it had.
	ended time.Time
	cost  time.Duration
	nodes int
}

// want asks for a whole plan, no sooner than at. A zero time asks for nothing.
func (p *pacer) want(at time.Time, urgent bool) {
	if at.IsZero() {
		return
	}
	pause := max(10*time.Millisecond, 9*p.cost)
	if !urgent {
		pause = max(100*time.Millisecond, time.Duration(p.nodes)*2*time.Millisecond)
	}
	p.due = view.Sooner(p.due, view.Latest(at, p.ended.Add(pause)))
}

func (p *pacer) done(began time.Time, nodes int) {
	*p = pacer{ended: time.Now(), cost: time.Since(began), nodes: nodes}
}
