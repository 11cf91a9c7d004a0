package untaint

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// regater follows the open nodes, and gates them again. It has a queue of its own, so that it delays no opening.
type regater struct {
	*scope
	queue loop
	slots slots

	mu sync.Mutex
	// nodes has only those on which some check fails.
	nodes map[string]openNode
}

// openNode is what we keep about an open node between syncs.
type openNode struct {
	uid    types.UID
	down   map[string]downtime
	outage *Outage
	// refusal is the apiserver's answer to the last taint, if it refused that.
	refusal string
}

func newRegater(s *scope) *regater {
	return &regater{scope: s, queue: newLoop("regate"), slots: slots{caches: s.Caches, taken: map[string]string{}}, nodes: map[string]openNode{}}
}

func (r *regater) outages() []Outage {
	r.mu.Lock()
	defer r.mu.Unlock()
	var all []Outage
	for _, n := range r.nodes {
		if n.outage != nil {
			all = append(all, *n.outage)
		}
	}
	return all
}

func (r *regater) sync(ctx context.Context, name string) error {
	r.mu.Lock()
	before := r.nodes[name]
	r.mu.Unlock()
	n, err := r.judge(ctx, r.Caches.Nodes.Get("", name), before)

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.nodes[name] = n; len(n.down) == 0 {
		delete(r.nodes, name)
	}
	if (n.outage == nil) != (before.outage == nil) || n.outage != nil && *n.outage != *before.outage {
		r.reportChanged()
	}
	return err
}

func (r *regater) judge(ctx context.Context, node *view.Node, before openNode) (openNode, error) {
	current := r.State.Get()
	if current.Accepted == nil || node == nil || current.Accepted.Gate.Closes(&node.Node) {
		return openNode{}, nil
	}
	if before.uid != node.UID {
		before = openNode{}
	}
	snapshot := r.gather(current, node)
	review := reviewOpen(snapshot, before.down)
	n := openNode{uid: node.UID, down: review.down, outage: review.outage}
	var err error
	switch {
	case review.regate != "":
		n.refusal = before.refusal
		err = r.regate(ctx, snapshot, review, &n)
	case review.marks != node.Marks && !snapshot.Gate.DryRun:
		err = r.mark(ctx, node, review.marks)
	}
	r.queue.wakeAt(node.Name, review.due, snapshot.Now)
	if hasRebooted(node) {
		r.queue.wakeAt(node.Name, catchUp(node), snapshot.Now)
	}
	if n.outage != nil {
		r.queue.wakeAt(node.Name, n.outage.retry(snapshot), snapshot.Now)
	}
	return n, err
}

// mark is not tried again after a refusal until the node or its pods change.
func (r *regater) mark(ctx context.Context, node *view.Node, marks view.Marks) error {
	err := patchNode(ctx, r.Client, &node.Node, node.Spec.Taints, marks)
	if refused(err) {
		r.event(ctx, node, corev1.EventTypeWarning, "RegateRefused", "Cannot annotate the node: "+view.Line(err.Error()))
		return nil
	}
	return err
}

// retry is when to look at a spared node again, or zero. No event of its own tells it that a slot is
// free, that a rollout or a bypass has ended, or that a policy has changed.
// The longer it has waited, the less the next seconds matter.
func (o *Outage) retry(snapshot Snapshot) time.Time {
	switch o.Spared {
	case SparedBypass:
		return snapshot.BypassEnd
	case SparedLimit, SparedRollout, SparedRefused:
		return snapshot.Now.Add(min(max(snapshot.Now.Sub(o.Since)/60, 5*time.Second), time.Minute))
	default:
		return time.Time{}
	}
}

func (r *regater) regate(ctx context.Context, snapshot Snapshot, review review, n *openNode) error {
	node, limit := snapshot.Node, snapshot.Gate.Regate.Limit(r.Caches.CountNodes())
	account := string(n.outage.Reason) + ": " + n.outage.Message
	switch r.slots.take(snapshot.Gate, node, limit) {
	case firstTooMany:
		r.event(ctx, node, corev1.EventTypeWarning, "RegateLimitReached", fmt.Sprintf("Not gating this node or any other again, as gate.regate.maxNodes allows %d; %s", limit, account))
		fallthrough
	case tooMany:
		n.outage.Spared = SparedLimit
		return nil
	case justRefused:
		n.outage.Spared = SparedRefused
		return nil
	case granted:
	}
	marks := review.marks
	marks.Regated = review.regate
	err := patchNode(ctx, r.Client, &node.Node, append(slices.Clone(node.Spec.Taints), gateFor(snapshot.Gate, marks)), marks)
	switch {
	case err == nil:
		why := "the node has rebooted"
		if review.regate == view.AfterUnready {
			why = "a required pod has not been Ready for " + snapshot.Gate.Regate.AfterUnready.Duration.String()
		}
		r.metrics.regatings.WithLabelValues(string(review.regate)).Inc()
		r.event(ctx, node, corev1.EventTypeWarning, "GateClosed", "Gated the node again, as "+why+"; "+account)
		*n = openNode{}
	case refused(err):
		r.slots.refuse(node)
		n.outage.Spared = SparedRefused
		if refusal := view.Line(err.Error()); refusal != n.refusal {
			n.refusal = refusal
			r.event(ctx, node, corev1.EventTypeWarning, "RegateRefused", refusal)
		}
		return nil
	case apierrors.IsNotFound(err):
		*n = openNode{}
	}
	return err
}
