// Package daemon owns the DaemonSets: it stores them, carries out what package
// plan decides for their pods, and reports where their rollouts stand.
package daemon

import (
	"context"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/caches"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// Options is what a Controller works with.
type Options struct {
	Client   kubernetes.Interface
	Caches   *caches.Cluster
	State    *state.Store
	Events   record.EventRecorder
	Registry prometheus.Registerer
	// ConfigMap is the one that decides.
	ConfigMap config.Key
	Builtin   BuiltinMode
	// Refused is told when admission starts or stops refusing a node's first pod.
	Refused func(node string, daemonSet config.Key, message string)
	// BeginFirstPod, if set, is asked before a gated node is given a pod that the built-in controller would
	// create too if the node opened just then. After a yes, end is called once the create has its answer.
	BeginFirstPod func(node string, daemonSet config.Key) (end func(created bool), ok bool)
	// Checker is needed for rollout.checks. Without one, they give no answer.
	Checker Checker
}

// Controller runs one worker for each DaemonSet in the state.
type Controller struct {
	options Options
	builtin *detector
	metrics *metrics
	changed signal

	mu      sync.RWMutex
	workers map[config.Key]*worker
}

// signal wakes one goroutine, and never blocks the sender.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// New returns a controller that does nothing until it runs.
func New(options Options) *Controller {
	c := &Controller{options: options, metrics: newMetrics(options.Registry), changed: newSignal(), workers: map[config.Key]*worker{}}
	c.builtin = newDetector(options.Builtin, c.InputChanged)
	return c
}

// Run blocks until ctx has ended and no write is under way. The node cache must have synced.
func (c *Controller) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { c.builtin.run(ctx, c.options.Client) })
	for {
		c.staff(ctx, &running)
		select {
		case <-ctx.Done():
			return
		case <-c.changed:
		}
	}
}

func (c *Controller) staff(ctx context.Context, running *sync.WaitGroup) {
	c.mu.Lock()
	defer c.mu.Unlock()
	keys := c.options.State.Get().Keys()
	var namespaces []string
	for _, key := range keys {
		namespaces = append(namespaces, key.Namespace)
	}
	for key := range c.workers {
		namespaces = append(namespaces, key.Namespace)
	}
	c.options.Caches.Use(ctx, namespaces)

	for _, key := range keys {
		if c.workers[key] != nil {
			continue
		}
		w := newWorker(c, key)
		c.workers[key] = w
		running.Go(func() {
			w.run(klog.NewContext(ctx, klog.FromContext(ctx).WithValues("daemonSet", key.String())))
			c.metrics.forget(key)
			c.mu.Lock()
			defer c.mu.Unlock()
			delete(c.workers, key)
			c.changed.send()
		})
	}
	for _, w := range c.workers {
		w.inbox.touchSet()
	}
}

// InputChanged must be called after a new input has been accepted.
func (c *Controller) InputChanged() { c.changed.send() }

func (c *Controller) each(visit func(*worker)) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, w := range c.workers {
		visit(w)
	}
}

// NodeChanged is part of [caches.Listener].
func (c *Controller) NodeChanged(name string) { c.each(func(w *worker) { w.inbox.touchNode(name) }) }

// PodChanged is part of [caches.Listener].
func (c *Controller) PodChanged(pod *view.Pod) {
	c.each(func(w *worker) {
		if pod.Namespace == w.key.Namespace && (pod.Controller.UID == "" || pod.Controller.Name == w.key.Name || pod.Held(w.key.Name) || pod.PullsFor(w.key.Name)) {
			w.inbox.touchPod(pod)
		}
	})
}

// NamespaceChanged is part of [caches.Listener].
func (c *Controller) NamespaceChanged(namespace string) {
	c.each(func(w *worker) {
		if namespace == w.key.Namespace {
			w.inbox.touchSet()
		}
	})
}
