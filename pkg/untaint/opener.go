package untaint

import (
	"cmp"
	"context"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// opener decides on the gated nodes, and opens them.
type opener struct {
	*scope
	queue     loop
	firstPods *firstPods

	mu      sync.Mutex
	nodes   map[string]gatedNode
	touched map[string]time.Time // the first event of a node since its last sync
}

// gatedNode is what we keep about a gated node between syncs.
type gatedNode struct {
	uid types.UID
	// decision is nil before the first.
	decision *Decision
	marks    view.Marks
	// due is since when the gate has been due to open.
	due time.Time
	// failing is when the first of the failed patches since then had its answer.
	failing time.Time
	// opened is the version of the node from which we removed the gate.
	opened string
	// refusal is the apiserver's answer to the last removal, if it refused that.
	refusal string
	// These have been announced.
	timedOut, wouldOpen bool
	blockedFor          Reason
}

func newOpener(s *scope) *opener {
	return &opener{
		scope: s, queue: newLoop("gate"), firstPods: &firstPods{scope: s, nodes: map[string]*turn{}},
		nodes: map[string]gatedNode{}, touched: map[string]time.Time{},
	}
}

// touch syncs a node that is gated, or was until now.
func (o *opener) touch(name string, gated bool) {
	if !gated {
		o.firstPods.forget(name)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if _, was := o.nodes[name]; was || gated {
		o.touched[name] = cmp.Or(o.touched[name], time.Now())
		o.queue.Add(name)
	}
}

// decisions lists the nodes that are gated as far as we know.
func (o *opener) decisions() []Gated {
	o.mu.Lock()
	defer o.mu.Unlock()
	all := make([]Gated, 0, len(o.nodes))
	for name, n := range o.nodes {
		if n.opened == "" && n.decision != nil {
			all = append(all, Gated{Node: name, UID: n.uid, Decision: *n.decision})
		}
	}
	return all
}

func (o *opener) sync(ctx context.Context, name string) error {
	o.mu.Lock()
	n, touched := o.nodes[name], cmp.Or(o.touched[name], time.Now())
	// Being listed makes sure that we hear of the node losing its gate meanwhile.
	o.nodes[name] = n
	delete(o.touched, name)
	o.mu.Unlock()

	node := o.Caches.Nodes.Get("", name)
	gated, err := o.judge(ctx, node, &n, touched)
	// The node has changed since the cache saw it. A heartbeat is enough for that.
	for tries := 0; apierrors.IsConflict(err) && tries < 5; tries++ {
		fresh, readErr := o.Client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if err = readErr; err == nil {
			node = view.OfNode(fresh, node, time.Now())
			gated, err = o.judge(ctx, node, &n, touched)
		}
	}

	o.mu.Lock()
	defer o.mu.Unlock()
	if o.nodes[name] = n; !gated {
		delete(o.nodes, name)
	}
	o.reportChanged()
	return err
}

// judge decides on a node, acts on that, and reports whether it is still to be watched.
func (o *opener) judge(ctx context.Context, node *view.Node, n *gatedNode, touched time.Time) (bool, error) {
	current := o.State.Get()
	if current.Accepted == nil || node == nil {
		return false, nil
	}
	if gate := InForce(current); !gate.Closes(&node.Node) {
		err := o.noteOpenedByHand(ctx, gate, node, n)
		return err != nil, err
	}
	if n.uid == node.UID && predatesPatch(node, n.opened) {
		// A gate that returns at once may look to a cache like one that never left.
		o.queue.AddAfter(node.Name, time.Second)
		return true, nil
	}
	if n.uid != node.UID || n.opened != "" {
		*n = gatedNode{uid: node.UID}
	}
	snapshot := o.gather(current, node)
	snapshot.Previous = n.decision
	d := Decide(snapshot)
	n.decision, n.marks = &d, node.Marks
	o.announce(ctx, node, n)
	if !d.Open {
		n.due, n.failing, n.refusal = time.Time{}, time.Time{}, ""
		o.firstPods.staysGated(node.Name)
		for _, at := range []time.Time{d.Deadline, catchUp(node), labelsDue(node)} {
			o.queue.wakeAt(node.Name, at, snapshot.Now)
		}
		return true, nil
	}

	n.due = cmp.Or(n.due, touched)
	if from := o.firstPods.beginOpening(node); from.After(snapshot.Now) {
		// A refusal stands until the next try.
		snapshot.RemovalRefused = n.refusal
		n.decision = new(Decide(snapshot))
		o.queue.wakeAt(node.Name, from, snapshot.Now)
		return true, nil
	}
	err := remove(ctx, o.Client, snapshot.Gate, &node.Node, node.Marks, d.Cause)
	switch {
	case err == nil:
		n.opened = node.ResourceVersion
		o.announceOpened(ctx, node, n)
	case refused(err):
		o.firstPods.failsToOpen(node.Name)
		snapshot.RemovalRefused = view.Line(err.Error())
		n.decision = new(Decide(snapshot))
		o.announce(ctx, node, n)
		if n.refusal != snapshot.RemovalRefused {
			n.refusal = snapshot.RemovalRefused
			o.event(ctx, node, corev1.EventTypeWarning, names.EventRemovalRefused, n.refusal)
		}
	case !apierrors.IsConflict(err):
		n.refusal = ""
		// At first a failed patch may be one that has landed, and only lost its reply.
		if n.failing = cmp.Or(n.failing, time.Now()); time.Since(n.failing) >= stuckAfter {
			o.firstPods.failsToOpen(node.Name)
		}
	}
	return true, err
}

// noteOpenedByHand has the removal of a gate with kubectl count as `gate open`. A gate that we put back has a mark that shows as much.
func (o *opener) noteOpenedByHand(ctx context.Context, gate config.Gate, node *view.Node, n *gatedNode) error {
	held := n.uid == node.UID && n.decision != nil && n.decision.Cause == ""
	if !held || !gate.Regate.On() || gate.DryRun || node.Marks != n.marks || node.Marks.Regated != "" {
		return nil
	}
	marks := node.Marks
	marks.Suspended = true
	if err := patchNode(ctx, o.Client, &node.Node, node.Spec.Taints, marks); !refused(err) && !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

func (o *opener) announce(ctx context.Context, node *view.Node, n *gatedNode) {
	d := n.decision
	account := string(d.Reason) + ": " + d.Message
	if d.Phase == Blocked && d.Reason != n.blockedFor {
		n.blockedFor = d.Reason
		o.event(ctx, node, corev1.EventTypeWarning, "GateBlocked", account)
	}
	if d.Phase == TimedOut && !n.timedOut {
		n.timedOut = true
		o.metrics.timeouts.WithLabelValues(string(d.Reason)).Inc()
		o.event(ctx, node, corev1.EventTypeWarning, "GateTimedOut", account)
	}
	if d.Cause != "" && !d.Open && !n.wouldOpen {
		n.wouldOpen = true
		o.event(ctx, node, corev1.EventTypeNormal, "GateWouldOpen", "Dry run: "+d.opening())
	}
}

func (o *opener) announceOpened(ctx context.Context, node *view.Node, n *gatedNode) {
	d, eventType := n.decision, corev1.EventTypeWarning
	o.metrics.openings.WithLabelValues(string(d.Cause)).Inc()
	o.metrics.joinToOpen.Observe(time.Since(d.Since).Seconds())
	if d.Cause == CauseReady {
		eventType = corev1.EventTypeNormal
		o.metrics.readyToOpen.Observe(time.Since(n.due).Seconds())
	}
	o.event(ctx, node, eventType, names.EventOpened, "Removed the gate: "+d.opening())
}

// opening says why the gate opens.
func (d Decision) opening() string {
	why := map[Cause]string{
		CauseTimeout: "timed out under onTimeout: remove", CauseBypass: "the gate is bypassed", CauseRegateOff: "gate.regate has been switched off",
	}[d.Cause]
	switch {
	case why == "":
		return "every required pod is Ready"
	case d.Reason == "":
		return why
	default:
		return why + "; " + string(d.Reason) + ": " + d.Message
	}
}
