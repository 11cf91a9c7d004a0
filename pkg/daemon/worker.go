package daemon

import (
	"cmp"
	"context"
	"sync"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/caches"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// worker looks after one DaemonSet. All its fields but the inbox belong to its
// own goroutine; only jobs run beside it.
type worker struct {
	*Controller
	key   config.Key
	cache *caches.Namespace
	inbox inbox

	// basis is every snapshot but for its time and sites. It is nil while
	// there is no DaemonSet whose pods are ours to touch.
	basis *plan.Snapshot
	live  *appsv1.DaemonSet
	owning

	ledger  plan.Ledger
	lanes   lanes
	jobs    sync.WaitGroup
	refused sets.Set[string] // nodes whose first pod admission refuses

	// When each kind of work is next due; zero if it is not.
	setDue, wholeDue time.Time
	setErrors        int
	// The last whole plan: when it ended, what it cost and how many nodes it had.
	wholeAt    time.Time
	wholeCost  time.Duration
	wholeNodes int
	reportedAt time.Time // the last status write
}

func newWorker(c *Controller, key config.Key) *worker {
	return &worker{
		Controller: c, key: key, cache: c.options.Caches.Namespace(key.Namespace),
		inbox: inbox{wake: newSignal()}, lanes: newLanes(), refused: sets.New[string](),
	}
}

// run returns when ctx ends, or when the DaemonSet has left the input and been released.
func (w *worker) run(ctx context.Context) {
	defer w.jobs.Wait()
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
		// After an error, news of the set does not cut the back-off short, or our own writes would.
		if mail.set && (w.setErrors < 2 || w.setDue.IsZero()) || due(w.setDue) {
			if gone := w.syncSet(ctx); gone {
				return
			}
		}
		if w.basis != nil {
			w.syncNodes(ctx, mail.nodes)
			if due(w.wholeDue) {
				w.syncWhole(ctx)
			}
		}
		timer.Stop()
		if next := w.nextDue(); !next.IsZero() {
			timer.Reset(time.Until(next))
		}
	}
}

func due(t time.Time) bool { return !t.IsZero() && !time.Now().Before(t) }

// sooner returns the earlier of two times, where zero means never.
func sooner(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

func (w *worker) nextDue() time.Time {
	if w.basis == nil {
		return w.setDue
	}
	next := sooner(w.setDue, w.wholeDue)
	for _, l := range w.lanes.all() {
		if l.queued.Len() > 0 && l.running < l.width {
			next = sooner(next, view.Latest(l.closedUntil, time.Now()))
		}
	}
	return next
}

// wantWhole asks for a whole plan, no sooner than at. A whole plan costs time
// in proportion to the fleet, so it is paced: to a tenth of one core during a
// rollout, and otherwise to a share that does not grow with the fleet.
func (w *worker) wantWhole(at time.Time, urgent bool) {
	if at.IsZero() {
		return
	}
	pause := max(10*time.Millisecond, 9*w.wholeCost)
	if !urgent && w.basis != nil && w.basis.Record.Settled {
		pause = max(100*time.Millisecond, time.Duration(w.wholeNodes)*2*time.Millisecond)
	}
	w.wholeDue = sooner(w.wholeDue, view.Latest(at, w.wholeAt.Add(pause)))
}

func (w *worker) snapshot(nodes sets.Set[string]) plan.Snapshot {
	snapshot := *w.basis
	snapshot.Now, snapshot.Sites = time.Now(), make([]plan.Site, 0, len(nodes))
	version := w.cache.Pods.Version()
	for name := range nodes {
		site := plan.Site{Name: name, Node: w.options.Caches.Nodes.Get("", name), Pods: w.cache.PodsOn(name)}
		w.ledger.Annotate(&site, version)
		snapshot.Sites = append(snapshot.Sites, site)
	}
	return snapshot
}

// syncNodes serves the nodes that have changed, and those that wait for room.
func (w *worker) syncNodes(ctx context.Context, changed sets.Set[string]) {
	if len(changed) > 0 {
		w.wantWhole(time.Now(), false)
	}
	waited := sets.New[string]()
	for _, l := range w.lanes.all() {
		waited.Insert(l.next(time.Now())...)
	}
	for _, nodes := range []sets.Set[string]{waited, changed} {
		if len(nodes) > 0 {
			w.carryOut(ctx, plan.Decide(w.snapshot(nodes)))
		}
	}
}

func (w *worker) syncWhole(ctx context.Context) {
	began := time.Now()
	nodes := sets.New(w.cache.NodesWithPods()...).Insert(w.ledger.Nodes()...)
	for _, node := range w.options.Caches.Nodes.List() {
		nodes.Insert(node.Name)
	}
	snapshot := w.snapshot(nodes)
	snapshot.Whole = true
	decided := plan.Decide(snapshot)
	w.wholeDue, w.wholeAt, w.wholeCost, w.wholeNodes = time.Time{}, time.Now(), time.Since(began), len(nodes)
	w.carryOut(ctx, decided)

	if decided.Record != nil {
		if err := w.save(ctx, *decided.Record); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot go on with the rollout")
			w.wantWhole(time.Now().Add(time.Second), true)
			return
		}
		// Nothing may be planned from the old record.
		w.basis, w.setDue = nil, time.Now()
		return
	}
	if request := w.live.Annotations[names.Request]; request != "" && w.answered != request {
		w.answered, w.setDue = request, time.Now()
	}
	w.report(ctx, decided.Report)
	if !w.basis.Builtin {
		w.pruneHistory(ctx, snapshot.Sites)
	}
}

func (w *worker) carryOut(ctx context.Context, decided plan.Plan) {
	w.ledger.Remember(decided)
	for node := range decided.Memos {
		w.tellRefusal(node)
	}
	w.wantWhole(decided.Next, true)
	writer := podWriter{client: w.options.Client, daemonSet: w.live, holder: w.basis.Stored.Holder}
	for _, job := range decided.Jobs {
		l := w.lanes.of(job.Purpose)
		switch node := w.options.Caches.Nodes.Get("", job.Node); {
		case l.room(time.Now()) > 0:
			l.running++
			w.ledger.Begin(job)
			klog.FromContext(ctx).V(2).Info("Starting a job", "job", job)
			w.jobs.Go(func() { w.inbox.finish(job, writer.do(ctx, job)) })
		// Only a whole plan can spend budget. The end of a running job asks for one.
		case job.Purpose.Rolls():
			if l.running == 0 {
				w.wantWhole(l.closedUntil, true)
			}
		default:
			l.wait(job.Node, node != nil && w.basis.Gate.Closes(&node.Node))
		}
	}
}

func (w *worker) finish(f finished) {
	now := time.Now()
	w.lanes.of(f.job.Purpose).finish(f.outcome, now)
	w.ledger.Finish(f.job, f.outcome, now)
	w.metrics.countJob(w.key, f.job, f.outcome)
	w.wantWhole(now, f.job.Purpose.Rolls())
	if f.outcome.Denied {
		w.deniedAt, w.setDue = now, cmp.Or(w.setDue, now)
	}
	if f.job.Purpose != plan.Fill {
		return
	}
	if f.outcome.Refusal != plan.NoSetback {
		node := &corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: f.job.Node, UID: f.job.NodeUID}
		w.options.Events.AnnotatedEventf(node, map[string]string{names.DaemonSet: w.key.String()},
			corev1.EventTypeWarning, names.EventPodRefused, "%s", f.outcome.Message)
	}
	w.tellRefusal(f.job.Node)
}

func (w *worker) tellRefusal(node string) {
	switch tries := w.ledger.Memo(node).Fill; {
	case tries.Setback != plan.NoSetback:
		w.refused.Insert(node)
		w.options.Refused(node, w.key, tries.Message)
	case w.refused.Has(node):
		w.refused.Delete(node)
		w.options.Refused(node, w.key, "")
	}
}
