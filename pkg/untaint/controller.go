package untaint

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/caches"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// workers bounds the node patches that are in flight.
const workers = 16

// Options is what a Controller works with.
type Options struct {
	// Client should have a rate limit of its own, so that no rollout delays a gate.
	Client   kubernetes.Interface
	Caches   *caches.Cluster
	State    *state.Store
	Events   record.EventRecorder
	Registry prometheus.Registerer
}

// Controller opens gates.
type Controller struct {
	options Options
	queue   workqueue.TypedRateLimitingInterface[string]
	metrics *metrics

	mu       sync.Mutex
	gated    map[string]vigil
	touched  map[string]time.Time // the first event of a node since its last sync
	refusals map[refusalKey]string
	// stored stands for what all decisions take from the DaemonSet objects.
	stored string
}

// vigil is what we keep about a gated node between syncs.
type vigil struct {
	uid      types.UID
	decision Decision
	// due is since when the gate has been due to open.
	due time.Time
	// opened is the version of the node from which we removed the gate.
	opened      string
	refusal     string
	refusalTold time.Time
	// Each of these is announced once.
	timedOut, wouldOpen bool
}

type refusalKey struct {
	node      string
	daemonSet config.Key
}

// New returns a controller that does nothing until it runs.
func New(options Options) *Controller {
	c := &Controller{
		options: options, gated: map[string]vigil{}, touched: map[string]time.Time{}, refusals: map[refusalKey]string{},
		// Only a failed patch backs off, and any event of the node cuts that short.
		queue: workqueue.NewTypedRateLimitingQueueWithConfig(
			workqueue.NewTypedItemExponentialFailureRateLimiter[string](20*time.Millisecond, 10*time.Second),
			workqueue.TypedRateLimitingQueueConfig[string]{Name: "gate"}),
	}
	c.metrics = newMetrics(options.Registry, c.decisions)
	return c
}

// Run blocks until ctx has ended and no patch is under way. The node cache must have synced.
func (c *Controller) Run(ctx context.Context) {
	var running sync.WaitGroup
	for range workers {
		running.Go(func() {
			for name, done := c.queue.Get(); !done; name, done = c.queue.Get() {
				if ctx.Err() == nil {
					c.sync(ctx, name)
				}
				c.queue.Done(name)
			}
		})
	}
	<-ctx.Done()
	c.queue.ShutDown()
	running.Wait()
}

// InputChanged must be called after a new input has been accepted.
func (c *Controller) InputChanged() {
	for _, node := range c.options.Caches.Nodes.List() {
		c.NodeChanged(node.Name)
	}
}

// NodeChanged is part of [caches.Listener].
func (c *Controller) NodeChanged(name string) {
	in, node := c.options.State.Get().Input(), c.options.Caches.Nodes.Get("", name)
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, watched := c.gated[name]; watched || in != nil && node != nil && in.Gate.Closes(&node.Node) {
		if c.touched[name].IsZero() {
			c.touched[name] = time.Now()
		}
		c.queue.Add(name)
	}
}

// PodChanged is part of [caches.Listener].
func (c *Controller) PodChanged(pod *view.Pod) { c.NodeChanged(pod.Node) }

// NamespaceChanged is part of [caches.Listener]. Most such news is a count in a
// status, which must not cost a sync of every gated node.
func (c *Controller) NamespaceChanged(string) {
	in := c.options.State.Get().Input()
	if in == nil {
		return
	}
	c.mu.Lock()
	var stored []byte
	for _, entry := range in.DaemonSets {
		key := entry.Key()
		if cache := c.options.Caches.Namespace(key.Namespace); cache != nil && cache.Pods.Synced() && cache.DaemonSets.Synced() {
			stored = fmt.Append(stored, key)
			if ds := cache.DaemonSets.Get(key.Namespace, key.Name); ds != nil {
				stored = fmt.Append(stored, ds.UID, ds.Generation)
			}
		}
	}
	changed := c.stored != string(stored)
	c.stored = string(stored)
	c.mu.Unlock()
	if changed {
		c.InputChanged()
	}
}

// Refused notes that admission refuses a node's pod, or with no message that it has stopped.
func (c *Controller) Refused(node string, daemonSet config.Key, message string) {
	key := refusalKey{node, daemonSet}
	c.mu.Lock()
	c.refusals[key] = message
	if message == "" {
		delete(c.refusals, key)
	}
	c.mu.Unlock()
	c.NodeChanged(node)
}

func (c *Controller) decisions() []Decision {
	c.mu.Lock()
	defer c.mu.Unlock()
	all := make([]Decision, 0, len(c.gated))
	for _, v := range c.gated {
		if v.opened == "" && v.uid != "" {
			all = append(all, v.decision)
		}
	}
	return all
}
