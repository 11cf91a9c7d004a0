package caches

import (
	"context"
	"slices"
	"sync"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// foreign is the caches of one DaemonSet of another team: that DaemonSet, and only the pods that it selects.
type foreign struct {
	key  config.Key
	stop context.CancelFunc

	mu        sync.RWMutex
	daemonSet *Store[*appsv1.DaemonSet]
	// pods is nil until the DaemonSet has been seen. It is watched anew if the DaemonSet comes back with another selector.
	pods     *Store[*view.Pod]
	selector string
	stopPods context.CancelFunc
}

// Sighting is what the caches show of one DaemonSet.
type Sighting struct {
	// Synced is set once the DaemonSet and its pods have been listed. Otherwise Denial may say why not.
	Synced bool
	Denial error
	// DaemonSet is nil if it does not exist.
	DaemonSet *appsv1.DaemonSet

	pods *Store[*view.Pod]
}

// PodsOn returns the pods on a node that may be the DaemonSet's.
func (s Sighting) PodsOn(node string) []*view.Pod {
	if s.pods == nil {
		return nil
	}
	return podsOn(s.pods, node)
}

func sight(key config.Key, daemonSets *Store[*appsv1.DaemonSet], pods *Store[*view.Pod]) Sighting {
	switch {
	case !daemonSets.Synced():
		return Sighting{Denial: daemonSets.denial()}
	case pods != nil && !pods.Synced():
		return Sighting{Denial: pods.denial()}
	default:
		return Sighting{Synced: true, DaemonSet: daemonSets.Get(key.Namespace, key.Name), pods: pods}
	}
}

// Own returns what the caches of its namespace show of one of our DaemonSets.
func (c *Cluster) Own(key config.Key) Sighting {
	n := c.Namespace(key.Namespace)
	if n == nil {
		return Sighting{}
	}
	return sight(key, n.DaemonSets, n.Pods)
}

// Foreign returns what the caches show of a DaemonSet that has been given to [Cluster.UseForeign].
func (c *Cluster) Foreign(key config.Key) Sighting {
	c.mu.RLock()
	f := c.foreign[key]
	c.mu.RUnlock()
	if f == nil {
		return Sighting{}
	}
	f.mu.RLock()
	defer f.mu.RUnlock()
	s := sight(key, f.daemonSet, f.pods)
	// The watch of its pods is about to start.
	if s.DaemonSet != nil && metav1.FormatLabelSelector(s.DaemonSet.Spec.Selector) != f.selector {
		return Sighting{}
	}
	return s
}

// ForeignListener is told of changes to other teams' DaemonSets. Its methods must not block.
type ForeignListener interface {
	PodChanged(pod *view.Pod)
	NamespaceChanged(namespace string)
}

// UseForeign watches exactly the given DaemonSets of other teams.
func (c *Cluster) UseForeign(ctx context.Context, keys []config.Key, listener ForeignListener) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key, f := range c.foreign {
		if !slices.Contains(keys, key) {
			f.stop()
			delete(c.foreign, key)
		}
	}
	for _, key := range keys {
		if c.foreign[key] == nil {
			c.foreign[key] = c.watchForeign(ctx, key, listener)
		}
	}
}

func (c *Cluster) watchForeign(ctx context.Context, key config.Key, listener ForeignListener) *foreign {
	ctx, stop := context.WithCancel(ctx)
	f := &foreign{key: key, stop: stop, stopPods: func() {}}
	f.mu.Lock()
	defer f.mu.Unlock()
	requests := from(c.client.AppsV1().DaemonSets(key.Namespace), named(key.Name))
	f.daemonSet = watch(ctx, c.running.Go, whole(requests, "daemonsets", key.Namespace, &appsv1.DaemonSet{}, func() {
		c.followSelector(ctx, f, listener)
		listener.NamespaceChanged(key.Namespace)
	}))
	return f
}

// followSelector watches the pods that the DaemonSet selects now.
func (c *Cluster) followSelector(ctx context.Context, f *foreign, listener ForeignListener) {
	f.mu.Lock()
	defer f.mu.Unlock()
	ds := f.daemonSet.Get(f.key.Namespace, f.key.Name)
	if ds == nil || metav1.FormatLabelSelector(ds.Spec.Selector) == f.selector {
		return
	}
	f.stopPods()
	f.selector = metav1.FormatLabelSelector(ds.Spec.Selector)
	ctx, f.stopPods = context.WithCancel(ctx)
	src := c.podSource(f.key.Namespace, metav1.ListOptions{LabelSelector: f.selector}, view.OfForeignPod, listener.PodChanged)
	src.settled = func() { listener.NamespaceChanged(f.key.Namespace) }
	f.pods = watch(ctx, c.running.Go, src)
}
