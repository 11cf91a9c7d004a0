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

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// dispatcher starts a plan's jobs, and keeps account of them.
type dispatcher struct {
	*scope
	ledger  plan.Ledger
	lanes   lanes
	running sync.WaitGroup
	// done is called from a job's own goroutine.
	done    func(plan.Job, plan.Outcome)
	refused sets.Set[string] // nodes whose first pod admission refuses
	// turnedAway nodes were opening when we asked to give them a pod. They are planned again at askAgain, in case they stay gated.
	turnedAway sets.Set[string]
	askAgain   time.Time
}

func newDispatcher(s *scope, done func(plan.Job, plan.Outcome)) *dispatcher {
	return &dispatcher{scope: s, lanes: newLanes(), done: done, refused: sets.New[string](), turnedAway: sets.New[string]()}
}

// start starts the jobs that have room. It returns when a whole plan is needed for the rest, or zero.
func (d *dispatcher) start(ctx context.Context, decided plan.Plan, writer podWriter, base *plan.Snapshot) (again time.Time) {
	d.ledger.Remember(decided)
	for node := range decided.Memos {
		d.tellRefusal(node)
	}
	for _, job := range decided.Jobs {
		l := d.lanes.of(job.Purpose)
		switch node := d.Caches.Nodes.Get("", job.Node); {
		case l.room(time.Now()) > 0:
			end, ok := d.askGate(job, base.Builtin)
			if !ok {
				d.turnedAway.Insert(job.Node)
				d.askAgain = cmp.Or(d.askAgain, time.Now().Add(time.Second))
				continue
			}
			l.running++
			d.ledger.Begin(job)
			klog.FromContext(ctx).V(2).Info("Starting a job", "job", job)
			d.running.Go(func() {
				outcome := writer.do(ctx, job)
				end(outcome.Steps > 0)
				d.done(job, outcome)
			})
		// Only a whole plan can spend budget. The end of a running job asks for one.
		case job.Purpose.Rolls():
			if l.running == 0 {
				again = l.closedUntil
			}
		default:
			l.wait(job.Node, node != nil && base.Gate.Closes(&node.Node))
		}
	}
	return again
}

// takeWaiting returns the nodes whose jobs could not start, and are due to be planned again.
func (d *dispatcher) takeWaiting() sets.Set[string] {
	nodes := d.lanes.takeWaiting(time.Now())
	if due(d.askAgain) {
		nodes, d.askAgain = nodes.Union(d.turnedAway), time.Time{}
		d.turnedAway.Clear()
	}
	return nodes
}

// nextWaiting is when time alone gives [dispatcher.takeWaiting] a node, or zero.
func (d *dispatcher) nextWaiting() time.Time { return view.Sooner(d.lanes.nextRoom(), d.askAgain) }

// askGate reports whether a job may start. Only one that gives a gated node its first pod has to ask.
func (d *dispatcher) askGate(job plan.Job, builtin bool) (end func(created bool), ok bool) {
	if !builtin || job.Purpose != plan.Fill || job.Steps[0].Op != plan.Create || d.BeginFirstPod == nil {
		return func(bool) {}, true
	}
	return d.BeginFirstPod(job.Node, d.key)
}

func (d *dispatcher) finish(f finished, live *appsv1.DaemonSet) {
	now := time.Now()
	d.lanes.of(f.job.Purpose).finish(f.outcome, now)
	d.ledger.Finish(f.job, f.outcome, now)
	d.metrics.countJob(d.key, f.job, f.outcome)
	created := f.outcome.Tried && f.outcome.Refusal == plan.NoSetback && !f.outcome.Deferred
	switch create := f.job.Steps[0]; {
	case f.job.Purpose == plan.Fill && f.outcome.Refusal != plan.NoSetback:
		node := &corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: f.job.Node, UID: f.job.NodeUID}
		d.Events.AnnotatedEventf(node, map[string]string{names.DaemonSet: d.key.String()},
			corev1.EventTypeWarning, names.EventPodRefused, "%s", f.outcome.Message)
	case live != nil && (create.WithoutPrePull != "" || create.PrePull && f.outcome.Refusal != plan.NoSetback):
		d.Events.Eventf(live, corev1.EventTypeWarning, "PrePullFailed", "The pre-pull pod for node %s could not run: %s", f.job.Node, cmp.Or(create.WithoutPrePull, f.outcome.Message))
	case created && live != nil && create.Origin != nil && create.Origin.Why == view.Restore:
		d.Events.Eventf(live, corev1.EventTypeWarning, "NodeRestored", "Giving node %s revision %s again, because of the new pod: %s", f.job.Node, create.Revision.ID, create.Origin.Message)
	}
	d.tellRefusal(f.job.Node)
}

// tellRefusal lets the gate know why a node has no pod.
func (d *dispatcher) tellRefusal(node string) {
	switch tries := d.ledger.Memo(node).Fill; {
	case tries.Setback != plan.NoSetback:
		d.refused.Insert(node)
		d.Refused(node, d.key, tries.Message)
	case d.refused.Has(node):
		d.refused.Delete(node)
		d.Refused(node, d.key, "")
	}
}

// stop waits for the jobs that are under way, and takes back what the gate was told.
func (d *dispatcher) stop() {
	d.running.Wait()
	for node := range d.refused {
		d.Refused(node, d.key, "")
	}
}
