package untaint

import (
	"cmp"
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

const patchTimeout = 30 * time.Second

// sync is never called twice at once for one node.
func (c *Controller) sync(ctx context.Context, name string) {
	c.mu.Lock()
	v, touched := c.gated[name], cmp.Or(c.touched[name], time.Now())
	// Being listed makes sure that we hear of the node losing its gate meanwhile.
	c.gated[name] = v
	delete(c.touched, name)
	c.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, patchTimeout)
	defer cancel()
	node := c.options.Caches.Nodes.Get("", name)
	gated, err := c.judge(ctx, node, &v, touched)
	// The node has changed since the cache saw it. A heartbeat is enough for that.
	for tries := 0; apierrors.IsConflict(err) && tries < 5; tries++ {
		fresh, readErr := c.options.Client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if err = readErr; err == nil {
			gated, err = c.judge(ctx, view.OfNode(fresh, node, time.Now()), &v, touched)
		}
	}

	c.mu.Lock()
	c.gated[name] = v
	if !gated {
		delete(c.gated, name)
	}
	c.mu.Unlock()
	if err == nil || apierrors.IsNotFound(err) {
		c.queue.Forget(name)
		return
	}
	if v.refusal == "" && !apierrors.IsConflict(err) && ctx.Err() != context.Canceled {
		klog.FromContext(ctx).Error(err, "Cannot remove the gate; will try again", "node", name)
	}
	c.queue.AddRateLimited(name)
}

// judge decides on a node, acts on that, and reports whether it is still to be watched.
func (c *Controller) judge(ctx context.Context, node *view.Node, v *vigil, touched time.Time) (bool, error) {
	accepted := c.options.State.Get().Accepted
	if accepted == nil || node == nil || !accepted.Gate.Closes(&node.Node) {
		return false, nil
	}
	if v.uid == node.UID && v.opened != "" {
		if order, err := resourceversion.CompareResourceVersion(node.ResourceVersion, v.opened); err == nil && order <= 0 {
			// A gate that returns at once may look to a cache like one that never left.
			c.queue.AddAfter(node.Name, time.Second)
			return true, nil
		}
	}
	if v.uid != node.UID || v.opened != "" {
		*v = vigil{uid: node.UID}
	}
	snapshot := c.gather(accepted, node)
	v.decision = Decide(snapshot)
	c.announce(ctx, node, v)
	if !v.decision.Open {
		v.due, v.refusal = time.Time{}, ""
		if wait := v.decision.Deadline.Sub(snapshot.Now); wait > 0 {
			c.queue.AddAfter(node.Name, wait)
		}
		return true, nil
	}

	v.due = cmp.Or(v.due, touched)
	err := Remove(ctx, c.options.Client, accepted.Gate, &node.Node)
	switch {
	case err == nil:
		v.opened = node.ResourceVersion
		c.announceOpened(ctx, node, v)
	case apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err):
		snapshot.RemovalRefused = view.Line(err.Error())
		v.decision = Decide(snapshot)
		c.announceRefusal(ctx, node, v, snapshot.RemovalRefused)
	}
	return true, err
}

func (c *Controller) gather(accepted *state.Accepted, node *view.Node) Snapshot {
	snapshot := Snapshot{Now: time.Now(), Gate: accepted.Gate, Node: node, CSINode: c.options.Caches.CSINode(node.Name)}
	for _, entry := range accepted.DaemonSets {
		if !entry.Required {
			continue
		}
		key := entry.Key()
		required := Required{Key: key, Since: accepted.RequiredSince[key]}
		if cache := c.options.Caches.Namespace(key.Namespace); cache != nil && cache.Pods.Synced() && cache.DaemonSets.Synced() {
			required = required.Stored(cache.DaemonSets.Get(key.Namespace, key.Name))
			required.Pods = cache.PodsOn(node.Name)
		}
		c.mu.Lock()
		required.Refusal = c.refusals[refusalKey{node.Name, key}]
		c.mu.Unlock()
		snapshot.Required = append(snapshot.Required, required)
	}
	return snapshot
}
