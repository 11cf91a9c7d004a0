package manager

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/caches"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/untaint"
)

// retryRefused is how often input is offered again that the cluster refused,
// since what refused it may have been mended.
const retryRefused = 30 * time.Second

// input takes the user's ConfigMap into the state, and keeps our own two ConfigMaps whole.
type input struct {
	key      config.Key
	client   kubernetes.Interface
	cluster  *caches.Cluster
	store    *state.Store
	events   record.EventRecorder
	accepted prometheus.Gauge
	gate     *untaint.Controller
	daemons  *daemon.Controller

	configMap, stateMap, parameters *caches.Store[*corev1.ConfigMap]
	// queue holds the key of the user's ConfigMap whenever any of the three is to be looked at.
	queue workqueue.TypedRateLimitingInterface[config.Key]

	// judged is the version of the ConfigMap that the last verdict was on, which stands until again.
	judged    string
	again     time.Time
	complaint string // the last one logged
}

func newInput(
	ctx context.Context, m *manager, client kubernetes.Interface, cluster *caches.Cluster, store *state.Store, events record.EventRecorder,
	gate *untaint.Controller, daemons *daemon.Controller,
) *input {
	in := &input{
		key: m.ConfigMap, client: client, cluster: cluster, store: store, events: events, gate: gate, daemons: daemons,
		queue: workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[config.Key](50*time.Millisecond, 10*time.Second)),
		accepted: promauto.With(m.registry).NewGauge(prometheus.GaugeOpts{
			Name: "dsreadiness_input_accepted", Help: "1 if the ConfigMap's content is in force; 0 if it is refused or missing.",
		}),
	}
	watch := func(name string) *caches.Store[*corev1.ConfigMap] {
		return cluster.WatchConfigMap(ctx, in.key.Namespace, name, func() { in.queue.Add(in.key) })
	}
	in.configMap, in.stateMap, in.parameters = watch(in.key.Name), watch(names.State(in.key.Name)), watch(names.Parameters(in.key.Name))
	return in
}

func (in *input) run(ctx context.Context) {
	context.AfterFunc(ctx, in.queue.ShutDown)
	in.queue.Add(in.key)
	for key, stopped := in.queue.Get(); !stopped && ctx.Err() == nil; key, stopped = in.queue.Get() {
		if in.sync(ctx) {
			in.queue.Forget(key)
			in.queue.AddAfter(key, retryRefused)
		} else {
			in.queue.AddRateLimited(key)
		}
		in.queue.Done(key)
	}
}

// sync reports whether all is done.
func (in *input) sync(ctx context.Context) bool {
	// This comes first, as reading new input can wait for a webhook that is down.
	if in.stateMap.Synced() && in.store.NoteBypass(in.stateMap.Get(in.key.Namespace, names.State(in.key.Name))) {
		in.gate.InputChanged()
	}
	in.gate.Watch(ctx)
	err := in.read(ctx)
	if in.stateMap.Synced() {
		err = errors.Join(err, in.store.Restore(ctx, in.stateMap.Get(in.key.Namespace, names.State(in.key.Name))))
	}
	if err = errors.Join(err, in.keepParameters(ctx)); err != nil && ctx.Err() == nil {
		in.complain(ctx, err, "Cannot sync the ConfigMaps; will try again")
		return false
	}
	return in.stateMap.Synced() && in.parameters.Synced()
}

func (in *input) complain(ctx context.Context, err error, message string) {
	if in.complaint != err.Error() {
		in.complaint = err.Error()
		klog.FromContext(ctx).Error(err, message)
	}
}

func (in *input) read(ctx context.Context) error {
	cm, current := in.configMap.Get(in.key.Namespace, in.key.Name), in.store.Get()
	if cm == nil {
		in.accepted.Set(0)
		if in.judged != "missing" {
			in.judged = "missing"
			klog.FromContext(ctx).Info("The ConfigMap does not exist; create it from your DaemonSets' manifests",
				"configMap", in.key.String(), "lastGoodInputGoesOn", current.Accepted != nil)
		}
		return nil
	}
	if cm.ResourceVersion == in.judged && (in.again.IsZero() || time.Now().Before(in.again)) {
		return nil
	}
	in.again = time.Time{}
	var err error
	switch last := current.Accepted; {
	case last == nil || last.Digest != config.Digest(cm) || last.UID != cm.UID:
		err = in.consider(ctx, cm)
	case current.Refusal != nil:
		err = in.store.Update(ctx, func(s *state.State) { s.Refusal = nil })
	}
	if err != nil {
		in.judged = ""
		return err
	}
	in.judged = cm.ResourceVersion
	if in.store.Get().Refusal == nil {
		in.complaint = ""
		in.accepted.Set(1)
	}
	return nil
}

// consider accepts or refuses new content. An error means that neither is stored yet.
func (in *input) consider(ctx context.Context, cm *corev1.ConfigMap) error {
	last := in.store.Get()
	next, err := config.Parse(cm)
	if err == nil {
		// The rest depends on the cluster, which may change.
		in.again = time.Now().Add(retryRefused)
		err = config.CheckChange(last.Unreleased(), next)
	}
	if err == nil {
		err = config.CheckTaint(last.Input(), next, view.Plain(in.cluster.Nodes.List()))
	}
	if err == nil {
		err = daemon.Admit(ctx, in.client, changedManifests(last.Accepted, next, cm), in.key)
	}
	if problems, refused := errors.AsType[config.Problems](err); refused {
		return in.refuse(ctx, cm, problems)
	}
	if err != nil {
		in.accepted.Set(0)
		return err
	}
	if err = in.store.Accept(ctx, next, cm); errors.Is(err, state.ErrTooLarge) {
		return in.refuse(ctx, cm, config.Problems{{
			Cause: "with the templates that a rollback needs, " + err.Error(),
			Mend:  "move large values out of the pod templates, or wait until rollout.watch has ended for the last release",
		}})
	}
	if err != nil {
		return err
	}
	in.again = time.Time{}
	in.gate.Watch(ctx)
	in.daemons.InputChanged()
	in.gate.InputChanged()
	in.announce(ctx, cm, last.Input(), next)
	return nil
}

// changedManifests leaves out those that have been accepted before, so that a change of
// settings, such as a pause, takes effect even while a webhook for DaemonSets is down.
func changedManifests(last *state.Accepted, next *config.Input, cm *corev1.ConfigMap) *config.Input {
	if last == nil || last.UID != cm.UID {
		return next
	}
	return &config.Input{Gate: next.Gate, DaemonSets: slices.DeleteFunc(slices.Clone(next.DaemonSets), func(ds config.DaemonSet) bool {
		before, had := last.Find(ds.Key())
		return had && equality.Semantic.DeepEqual(before.Manifest, ds.Manifest)
	})}
}

func (in *input) announce(ctx context.Context, cm *corev1.ConfigMap, last, next *config.Input) {
	var keys []string
	for _, ds := range next.DaemonSets {
		keys = append(keys, ds.Key().String())
	}
	in.tell(ctx, cm, corev1.EventTypeNormal, "InputAccepted", "Managing "+cmp.Or(strings.Join(keys, ", "), "only the gate"))
	if last != nil && last.Gate.Taint.Key != next.Gate.Taint.Key {
		in.tell(ctx, cm, corev1.EventTypeWarning, "GateKeyChanged",
			fmt.Sprintf("The gate's key is now %s; nothing removes the taint %s any more, so stop registering nodes with it", next.Gate.Taint.Key, last.Gate.Taint.Key))
	}
	if len(next.NotApplied) > 0 {
		in.tell(ctx, cm, corev1.EventTypeWarning, "NotApplied",
			view.Line("Only DaemonSets are applied; apply these yourself: "+strings.Join(next.NotApplied, ", ")))
	}
}

func (in *input) tell(ctx context.Context, cm *corev1.ConfigMap, eventType, reason, message string) {
	klog.FromContext(ctx).Info(message, "configMap", in.key.String())
	in.events.Event(cm, eventType, reason, message)
}

func (in *input) refuse(ctx context.Context, cm *corev1.ConfigMap, problems config.Problems) error {
	in.accepted.Set(0)
	refusal := state.Refusal{Digest: config.Digest(cm), Message: bounded(problems.Error())}
	in.complain(ctx, errors.New(refusal.Message), "Refused the ConfigMap; the last good input, if any, goes on")
	if last := in.store.Get().Refusal; last != nil && *last == refusal {
		return nil
	}
	if err := in.store.Update(ctx, func(s *state.State) { s.Refusal = &refusal }); err != nil {
		return fmt.Errorf("noting the refusal: %w", err)
	}
	in.events.Event(cm, corev1.EventTypeWarning, "InputRefused", refusal.Message)
	return nil
}

// bounded keeps each problem to one short line, however long the text that it quotes.
func bounded(problems string) string {
	const half = 300
	lines := strings.Split(problems, "\n")
	for i, line := range lines {
		if len(line) > 2*half {
			lines[i] = strings.ToValidUTF8(line[:half]+"…"+line[len(line)-half:], "")
		}
	}
	return strings.Join(lines, "\n")
}
