// Package manager wires the controllers to a cluster, and runs them while it leads.
package manager

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/backoff"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/caches"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/check"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/untaint"
)

// The default rate limit. The bounds on writes in flight protect the apiserver
// first: they slow us down as much as it slows down.
const (
	DefaultQPS   = 300
	DefaultBurst = 600
)

// Options are the controller's flags.
type Options struct {
	REST        *rest.Config
	ConfigMap   config.Key
	Builtin     daemon.BuiltinMode
	LeaderElect bool
	// An address of "0" or "" is off.
	MetricsAddress, HealthAddress string
	Profiling                     bool
	QPS                           float32
	Burst                         int
	CheckEndpoints                check.Endpoints
}

type manager struct {
	Options
	registry *prometheus.Registry
	fence    fence
	ready    atomic.Bool
}

// Run returns nil once ctx has ended and nothing of ours is running. After an
// error, such as a lost Lease, the process should exit and be started again.
func Run(ctx context.Context, options Options) error {
	m := &manager{Options: options, registry: prometheus.NewRegistry()}
	stop, err := m.serve(ctx)
	if err != nil {
		return err
	}
	defer stop()
	leading := promauto.With(m.registry).NewGauge(prometheus.GaugeOpts{Name: "dsreadiness_leader", Help: "1 on the replica that does the work."})
	lead := func(ctx context.Context) error {
		leading.Set(1)
		defer leading.Set(0)
		return m.lead(ctx)
	}
	if !m.LeaderElect {
		return lead(ctx)
	}
	return m.elect(ctx, lead)
}

// client has a rate limit of its own.
func (m *manager) client(qps float32, burst int, wrap func(http.RoundTripper) http.RoundTripper) (kubernetes.Interface, error) {
	c := rest.CopyConfig(m.REST)
	// The apiserver takes the field manager's name from the user agent.
	c.UserAgent, c.QPS, c.Burst = names.Program, qps, burst
	c.ContentType, c.AcceptContentTypes = runtime.ContentTypeProtobuf, runtime.ContentTypeProtobuf+","+runtime.ContentTypeJSON
	// A warning about a pod would otherwise be logged for each node.
	c.WarningHandlerWithContext = &warnings{}
	c.Wrap(wrap)
	return kubernetes.NewForConfig(c)
}

// lead starts its caches only now, so that nothing in them is older than our leadership.
func (m *manager) lead(ctx context.Context) error {
	const eventQPS, eventBurst = 20, 100
	var clients [3]kubernetes.Interface
	for i, limit := range []struct {
		qps   float32
		burst int
	}{{m.QPS, m.Burst}, {m.QPS, m.Burst}, {eventQPS, eventBurst}} {
		var err error
		if clients[i], err = m.client(limit.qps, limit.burst, m.fence.wrap); err != nil {
			return err
		}
	}
	client, gateClient, eventClient := clients[0], clients[1], clients[2]

	store, err := m.openState(ctx, client)
	if err != nil || store == nil {
		return err
	}
	events, stopEvents := newRecorder(ctx, eventClient)
	defer stopEvents()
	cluster := caches.New(client)
	gate := untaint.New(untaint.Options{Client: gateClient, Caches: cluster, State: store, Events: events, Registry: m.registry})
	daemons := daemon.New(daemon.Options{
		Client: client, Caches: cluster, State: store, Events: events, Registry: m.registry,
		ConfigMap: m.ConfigMap, Builtin: m.Builtin, Refused: gate.Refused, BeginFirstPod: gate.BeginFirstPod,
		Checker: check.Checker{Endpoints: m.CheckEndpoints},
	})
	cluster.Start(ctx, gate, daemons)
	defer cluster.Wait()
	in := newInput(ctx, m, client, cluster, store, events, gate, daemons)

	// The ConfigMap may have come to require more while no controller ran.
	if cluster.Nodes.Wait(ctx) && in.configMap.Wait(ctx) {
		in.sync(ctx)
		m.ready.Store(true)
		klog.FromContext(ctx).Info("Running", "configMap", m.ConfigMap.String(), "builtinController", m.Builtin.String())
	}
	var running sync.WaitGroup
	for _, run := range []func(context.Context){in.run, gate.Run, gate.Publish, daemons.Run} {
		running.Go(func() { run(ctx) })
	}
	running.Wait()
	return nil
}

// openState waits out an apiserver that is away. It returns nil if ctx ends first.
func (m *manager) openState(ctx context.Context, client kubernetes.Interface) (*state.Store, error) {
	for pauses := (backoff.Doubling{First: 100 * time.Millisecond, Most: 5 * time.Second}).Steps(); ; {
		store, err := state.Open(ctx, client.CoreV1().ConfigMaps(m.ConfigMap.Namespace), names.State(m.ConfigMap.Name))
		switch {
		case err == nil:
			return store, nil
		case errors.Is(err, state.ErrNewer):
			return nil, fmt.Errorf("cannot start: %w", err)
		case ctx.Err() == nil:
			klog.FromContext(ctx).Error(err, "Cannot start yet; will try again")
		}
		select {
		case <-ctx.Done():
			return nil, nil
		case <-time.After(pauses.Step()):
		}
	}
}

func newRecorder(ctx context.Context, client kubernetes.Interface) (record.EventRecorder, func()) {
	broadcaster := record.NewBroadcaster(record.WithContext(context.WithoutCancel(ctx)), record.WithCorrelatorOptions(record.CorrelatorOptions{
		// By default an object's events share one allowance, and a chatty reason would silence a rollback.
		SpamKeyFunc: func(e *corev1.Event) string { return string(e.InvolvedObject.UID) + e.InvolvedObject.Name + e.Reason },
		QPS:         0.1,
	}))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: client.CoreV1().Events("")})
	return broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: names.Program}), broadcaster.Shutdown
}

// warnings logs each of the apiserver's warnings once.
type warnings struct{ seen sync.Map }

func (w *warnings) HandleWarningHeaderWithContext(ctx context.Context, _ int, _, text string) {
	if _, repeated := w.seen.LoadOrStore(text, struct{}{}); !repeated {
		klog.FromContext(ctx).Info("The apiserver warns", "warning", text)
	}
}
