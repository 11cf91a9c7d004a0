// Package caches watches the cluster: nodes everywhere, and everything else
// only in the namespaces in use, or for the DaemonSets that rules name.
package caches

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// Listener is told what has changed. Its methods must not block.
type Listener interface {
	// NodeChanged is for a node's view or its CSI drivers: never a heartbeat.
	NodeChanged(name string)
	PodChanged(pod *view.Pod)
	// NamespaceChanged is for its DaemonSets, their revisions and holders, and for its caches having synced.
	// It is called with no namespace when the CSINodes have synced.
	NamespaceChanged(namespace string)
}

var everything, managed = metav1.ListOptions{}, metav1.ListOptions{LabelSelector: names.Managed}

// Cluster is all the caches.
type Cluster struct {
	Nodes *Store[*view.Node]

	client    kubernetes.Interface
	listeners []Listener
	running   sync.WaitGroup
	nodeCount atomic.Int64

	mu         sync.RWMutex
	namespaces map[string]*Namespace
	foreign    map[config.Key]*foreign
	csiNodes   *Store[*view.CSINode]
}

// New returns caches that watch nothing yet.
func New(client kubernetes.Interface) *Cluster {
	return &Cluster{client: client, namespaces: map[string]*Namespace{}, foreign: map[config.Key]*foreign{}}
}

// Start watches nodes until ctx ends. It must be the first call.
func (c *Cluster) Start(ctx context.Context, listeners ...Listener) {
	c.listeners = listeners
	// Listeners hear of a node after the store has it, too late to date a taint.
	var mu sync.Mutex
	last := map[string]*view.Node{}
	started := make(chan struct{})
	defer close(started)
	c.Nodes = watch(ctx, func(f func()) { c.running.Go(func() { <-started; f() }) }, source[*corev1.Node, *view.Node]{
		requests: from(c.client.CoreV1().Nodes(), everything), resource: "nodes", example: &corev1.Node{},
		indexers: cache.Indexers{isRegated: indexRegated},
		reduce: func(node *corev1.Node, _ *view.Node) *view.Node {
			mu.Lock()
			defer mu.Unlock()
			last[node.Name] = view.OfNode(node, last[node.Name], time.Now())
			c.nodeCount.Store(int64(len(last)))
			return last[node.Name]
		},
		changed: func(before, after *view.Node) {
			if after == nil {
				mu.Lock()
				if known := last[before.Name]; known != nil && known.UID == before.UID {
					delete(last, before.Name)
					c.nodeCount.Store(int64(len(last)))
				}
				mu.Unlock()
			}
			if before == nil || after == nil || !before.Same(after) {
				c.nodeChanged(cmp.Or(before, after).Name)
			}
		},
	})
}

// CountNodes is the number of nodes.
func (c *Cluster) CountNodes() int { return int(c.nodeCount.Load()) }

const isRegated = "regated"

// Regated lists the nodes that are marked as gated again.
func (c *Cluster) Regated() []*view.Node { return c.Nodes.indexed(isRegated, isRegated) }

func indexRegated(node any) ([]string, error) {
	if as[*view.Node](node).Marks.Regated == "" {
		return nil, nil
	}
	return []string{isRegated}, nil
}

func (c *Cluster) nodeChanged(name string) {
	for _, l := range c.listeners {
		l.NodeChanged(name)
	}
}

func (c *Cluster) namespaceChanged(name string) {
	for _, l := range c.listeners {
		l.NamespaceChanged(name)
	}
}

// Wait blocks until every watch has ended with its context.
func (c *Cluster) Wait() { c.running.Wait() }

// Namespace is the caches of one namespace.
type Namespace struct {
	Pods       *Store[*view.Pod]
	DaemonSets *Store[*appsv1.DaemonSet]
	Revisions  *Store[*appsv1.ControllerRevision]
	Holders    *Store[*corev1.PodTemplate]

	stop context.CancelFunc
}

const byNode = "node"

// PodsOn returns the pods that are bound or pinned to a node.
func (n *Namespace) PodsOn(node string) []*view.Pod { return podsOn(n.Pods, node) }

func podsOn(pods *Store[*view.Pod], node string) []*view.Pod { return pods.indexed(byNode, node) }

// NodesWithPods lists the nodes, existing or not, that PodsOn has pods for.
func (n *Namespace) NodesWithPods() []string {
	return n.Pods.informer.GetIndexer().ListIndexFuncValues(byNode)
}

// Synced reports whether all the caches have had their first full list.
func (n *Namespace) Synced() bool {
	return n.Pods.Synced() && n.DaemonSets.Synced() && n.Revisions.Synced() && n.Holders.Synced()
}

// Denial is the first missing permission that keeps the caches from syncing,
// once each of them has either synced or been denied.
func (n *Namespace) Denial() error {
	denials := []error{n.Pods.denial(), n.DaemonSets.denial(), n.Revisions.denial(), n.Holders.denial()}
	for i, synced := range []bool{n.Pods.Synced(), n.DaemonSets.Synced(), n.Revisions.Synced(), n.Holders.Synced()} {
		if !synced && denials[i] == nil {
			return nil
		}
	}
	return cmp.Or(denials...)
}

// Namespace returns the caches of a namespace in use, or nil.
func (c *Cluster) Namespace(name string) *Namespace {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.namespaces[name]
}

// Use watches exactly the given namespaces.
func (c *Cluster) Use(ctx context.Context, namespaces []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for name, n := range c.namespaces {
		if !slices.Contains(namespaces, name) {
			n.stop()
			delete(c.namespaces, name)
		}
	}
	for _, name := range namespaces {
		if c.namespaces[name] == nil {
			c.namespaces[name] = c.watchNamespace(ctx, name)
		}
	}
}

func (c *Cluster) watchNamespace(ctx context.Context, name string) *Namespace {
	ctx, stop := context.WithCancel(ctx)
	core, apps := c.client.CoreV1(), c.client.AppsV1()
	changed := func() { c.namespaceChanged(name) }
	pods := c.podSource(name, everything, view.OfPod, func(pod *view.Pod) {
		for _, l := range c.listeners {
			l.PodChanged(pod)
		}
	})
	pods.settled = changed
	return &Namespace{
		stop:       stop,
		Pods:       watch(ctx, c.running.Go, pods),
		DaemonSets: watch(ctx, c.running.Go, whole(from(apps.DaemonSets(name), everything), "daemonsets", name, &appsv1.DaemonSet{}, changed)),
		Revisions:  watch(ctx, c.running.Go, whole(from(apps.ControllerRevisions(name), everything), "controllerrevisions", name, &appsv1.ControllerRevision{}, changed)),
		Holders:    watch(ctx, c.running.Go, whole(from(core.PodTemplates(name), managed), "podtemplates", name, &corev1.PodTemplate{}, changed)),
	}
}

func (c *Cluster) podSource(namespace string, only metav1.ListOptions, reduce func(*corev1.Pod) *view.Pod, changed func(*view.Pod)) source[*corev1.Pod, *view.Pod] {
	return source[*corev1.Pod, *view.Pod]{
		requests: from(c.client.CoreV1().Pods(namespace), only), resource: "pods", namespace: namespace, example: &corev1.Pod{},
		indexers: cache.Indexers{byNode: func(pod any) ([]string, error) { return []string{as[*view.Pod](pod).Node}, nil }},
		reduce:   func(pod *corev1.Pod, previous *view.Pod) *view.Pod { return reduce(pod).Follow(previous, time.Now()) },
		changed: func(before, after *view.Pod) {
			if before != nil && (after == nil || before.Controller != after.Controller || before.Node != after.Node) {
				changed(before)
			}
			if after != nil {
				changed(after)
			}
		},
	}
}

func named(name string) metav1.ListOptions {
	return metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, name).String()}
}

// whole is the source of objects that are few, and kept as they are.
func whole[T Object](requests requests, resource, namespace string, example T, changed func()) source[T, T] {
	return source[T, T]{
		requests: requests, resource: resource, namespace: namespace, example: example,
		reduce: func(object, _ T) T { return object }, changed: func(_, _ T) { changed() }, settled: changed,
	}
}

// WatchConfigMap watches one ConfigMap by name, so that RBAC can be as narrow.
func (c *Cluster) WatchConfigMap(ctx context.Context, namespace, name string, changed func()) *Store[*corev1.ConfigMap] {
	src := whole(from(c.client.CoreV1().ConfigMaps(namespace), named(name)), "configmaps", namespace, &corev1.ConfigMap{}, changed)
	src.settled = nil
	return watch(ctx, c.running.Go, src)
}

// WatchCSINodes starts to watch CSINodes, unless that has been done.
func (c *Cluster) WatchCSINodes(ctx context.Context) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.csiNodes == nil {
		c.csiNodes = watch(ctx, c.running.Go, source[*storagev1.CSINode, *view.CSINode]{
			requests: from(c.client.StorageV1().CSINodes(), everything), resource: "csinodes", example: &storagev1.CSINode{},
			reduce:  func(csi *storagev1.CSINode, _ *view.CSINode) *view.CSINode { return view.OfCSINode(csi) },
			changed: func(before, after *view.CSINode) { c.nodeChanged(cmp.Or(before, after).Name) },
			settled: func() { c.namespaceChanged(metav1.NamespaceAll) },
		})
	}
}

// CSINodesSynced reports whether CSINodes are watched, and have had their first full list.
func (c *Cluster) CSINodesSynced() bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.csiNodes != nil && c.csiNodes.Synced()
}

// CSINode returns a node's CSINode, or nil if none has been seen.
func (c *Cluster) CSINode(name string) *view.CSINode {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.csiNodes == nil {
		return nil
	}
	return c.csiNodes.Get("", name)
}
