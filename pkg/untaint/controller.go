package untaint

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/record"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/caches"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// These bound the node patches that are in flight.
const openers, regaters = 16, 4

// Options is what a Controller works with.
type Options struct {
	// Client should have a rate limit of its own, so that no rollout delays a gate.
	Client   kubernetes.Interface
	Caches   *caches.Cluster
	State    *state.Store
	Events   record.EventRecorder
	Registry prometheus.Registerer
}

// Controller opens gates, and closes them again.
type Controller struct {
	scope   *scope
	opener  *opener
	regater *regater
	// running is set once there is a node cache.
	running atomic.Bool

	mu sync.Mutex
	// stored stands for what all decisions take from the DaemonSet objects.
	stored string
}

// New returns a controller that does nothing until it runs.
func New(options Options) *Controller {
	s := &scope{Options: options, began: time.Now(), metrics: newMetrics(options.Registry), changed: make(chan struct{}, 1)}
	c := &Controller{scope: s, opener: newOpener(s), regater: newRegater(s)}
	options.Registry.MustRegister(census{c})
	return c
}

// Run blocks until ctx has ended and no patch is under way. The node cache must have synced.
func (c *Controller) Run(ctx context.Context) {
	c.running.Store(true)
	var running sync.WaitGroup
	running.Go(func() { c.opener.queue.run(ctx, openers, c.opener.sync) })
	running.Go(func() { c.regater.queue.run(ctx, regaters, c.regater.sync) })
	running.Wait()
}

// Watch starts the caches that the accepted input needs, until ctx ends, and stops those that it no longer does.
func (c *Controller) Watch(ctx context.Context) {
	in := c.scope.State.Get().Input()
	if in == nil {
		return
	}
	if len(in.Gate.Drivers()) > 0 {
		c.scope.Caches.WatchCSINodes(ctx)
	}
	c.scope.Caches.UseForeign(ctx, in.Foreign(), c)
}

// InputChanged must be called after a new input has been accepted, and when a bypass has changed.
func (c *Controller) InputChanged() {
	c.mu.Lock()
	c.stored = ""
	c.mu.Unlock()
	c.syncAll()
}

func (c *Controller) syncAll() {
	nodes := c.scope.Caches.Nodes.List()
	// The order decides which nodes get the slots for gating again.
	slices.SortFunc(nodes, func(a, b *view.Node) int { return cmp.Compare(a.Name, b.Name) })
	for _, node := range nodes {
		c.NodeChanged(node.Name)
	}
	c.scope.reportChanged()
}

// NodeChanged is part of [caches.Listener].
func (c *Controller) NodeChanged(name string) {
	in, node := c.scope.State.Get().Input(), c.scope.Caches.Nodes.Get("", name)
	c.opener.touch(name, in != nil && node != nil && in.Gate.Closes(&node.Node))
	c.regater.queue.Add(name)
}

// PodChanged is part of [caches.Listener].
func (c *Controller) PodChanged(pod *view.Pod) {
	if pod.Controller.Kind == "" || pod.Controller.Kind == "DaemonSet" || pod.Controller.Kind == "PodTemplate" {
		c.NodeChanged(pod.Node)
	}
}

// NamespaceChanged is part of [caches.Listener]. Most such news is a count in a
// status, which must not cost a sync of every node.
func (c *Controller) NamespaceChanged(string) {
	c.mu.Lock()
	var stored []byte
	if current := c.scope.State.Get(); current.Accepted != nil {
		stored = fmt.Append(stored, InForce(current).Regate.On(), c.scope.Caches.CSINodesSynced())
		for _, required := range Awaited(current) {
			sighting := c.scope.sight(required)
			stored = fmt.Append(stored, required.Key, sighting.Synced, sighting.Denial)
			if ds := sighting.DaemonSet; ds != nil {
				stored = fmt.Append(stored, ds.UID, ds.Generation)
			}
		}
	}
	changed := c.stored != string(stored)
	c.stored = string(stored)
	c.mu.Unlock()
	if changed {
		c.syncAll()
	}
}

// Refused notes that admission refuses a node's pod, or with no message that it has stopped.
func (c *Controller) Refused(node string, daemonSet config.Key, message string) {
	if key := (refusalKey{node, daemonSet}); message == "" {
		c.scope.refusals.Delete(key)
	} else {
		c.scope.refusals.Store(key, message)
	}
	c.NodeChanged(node)
}

// BeginFirstPod asks whether a node may be given its pod of a DaemonSet, beside the built-in controller. The answer is
// no if the node is open or opening, and the caller should ask again in a second. After a yes, the caller must
// call end once its create has an answer, and the node's opening waits a short while for that pod.
func (c *Controller) BeginFirstPod(node string, daemonSet config.Key) (end func(created bool), ok bool) {
	if !c.opener.firstPods.beginCreate(node, daemonSet) {
		return nil, false
	}
	return func(created bool) {
		c.opener.firstPods.endCreate(node, daemonSet, created)
		c.NodeChanged(node)
	}, true
}
