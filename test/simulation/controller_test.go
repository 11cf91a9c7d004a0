package simulation

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/caches"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/untaint"
)

// controller is one process of ours, wired as the manager wires it.
type controller struct {
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	store   *state.Store
	caches  *caches.Cluster
	gate    *untaint.Controller
	daemons *daemon.Controller
}

func (w *world) startController() {
	c, client := &controller{}, client{w: w}
	c.ctx, c.stop = context.WithCancel(klog.NewContext(context.Background(), logr.Discard()))
	var err error
	if c.store, err = state.Open(c.ctx, stateClient{w: w}, "state"); err != nil {
		panic(err)
	}
	mode := map[bool]daemon.BuiltinMode{true: daemon.BuiltinPresent, false: daemon.BuiltinAbsent}[w.builtin]
	c.caches = caches.New(client)
	c.gate = untaint.New(untaint.Options{Client: client, Caches: c.caches, State: c.store, Events: recorder{w}, Registry: noRegistry{}})
	c.daemons = daemon.New(daemon.Options{
		Client: client, Caches: c.caches, State: c.store, Events: recorder{w},
		ConfigMap: config.Key{Namespace: namespace, Name: "input"}, Builtin: mode, Refused: c.gate.Refused, BeginFirstPod: c.gate.BeginFirstPod,
		Checker: monitor{w},
	})
	c.caches.Start(c.ctx, c.gate, c.daemons)
	c.gate.Watch(c.ctx)
	synctest.Wait()
	w.controller, w.disturbedAt, w.controllerSince = c, time.Now(), time.Now()
	w.tellBypass()
	w.readInput()
	c.running.Go(func() { c.gate.Run(c.ctx) })
	c.running.Go(func() { c.daemons.Run(c.ctx) })
	synctest.Wait()
}

// stopController is kill -9: requests that are on their way get lost.
func (w *world) stopController() {
	c := w.controller
	if c == nil {
		return
	}
	synctest.Wait()
	w.takeCalls()
	w.controller = nil
	c.stop()
	c.running.Wait()
	c.caches.Wait()
	a := &w.api
	a.nodes.watcher, a.csiNodes.watcher, a.pods.watcher, a.daemonSets.watcher, a.revisions.watcher, a.holders.watcher = nil, nil, nil, nil, nil, nil
	a.foreignSets.watcher, a.foreignPods.watcher = nil, nil
	w.forgetWhatOnlyMemoryKnew()
}

func (w *world) restartController(downFor time.Duration) {
	if w.controller != nil {
		w.note("world: the controller is down for %s", downFor)
		w.stopController()
		w.after(downFor, w.startController)
	}
}

// readInput has the controller accept what the user has configured.
func (w *world) readInput() {
	c := w.controller
	if c == nil || len(w.sets) == 0 {
		return
	}
	in := &config.Input{Gate: w.gate}
	for _, set := range w.sets {
		in.DaemonSets = append(in.DaemonSets, config.DaemonSet{Manifest: set.manifest, Required: !w.hasRules(), Rollout: set.rollout})
	}
	synctest.Wait()
	// The same input, read again after a restart, is not stored again.
	if last := c.store.Get().Accepted; last == nil || last.Digest != config.Digest(w.configMap()) {
		if err := c.store.Accept(c.ctx, in, w.configMap()); err != nil {
			w.after(time.Second, w.readInput)
			return
		}
	}
	c.gate.Watch(c.ctx)
	synctest.Wait()
	c.gate.InputChanged()
	c.daemons.InputChanged()
	synctest.Wait()
}

// configMap stands for the user's, of which only the identity and a digest are read.
func (w *world) configMap() *corev1.ConfigMap {
	cm := &corev1.ConfigMap{Data: map[string]string{"edit": strconv.Itoa(w.edits)}}
	cm.UID = "input"
	return cm
}

// edit is a change of the user's ConfigMap.
func (w *world) edit() {
	w.edits++
	w.readInput()
}

// annotate is how the subcommands steer.
func (w *world) annotate(set *daemonSet, key, value string) {
	if stored := w.stored(set); stored != nil {
		next := *stored
		next.Annotations = merge(next.Annotations, map[string]string{key: value})
		w.api.daemonSets.put(&next)
	}
}

// command does what a rollout subcommand does. The argument is a node to skip, or may be a step to approve or a release to return to.
func (w *world) command(set *daemonSet, verb plan.Verb, argument string) {
	if w.api.state == nil {
		return
	}
	stored, err := state.Decode(w.api.state)
	if err != nil {
		panic(err)
	}
	record, recorded := daemon.Records(stored)[config.Key{Namespace: namespace, Name: set.name}]
	if !recorded {
		return
	}
	revision := record.Target()
	if record.Rejected() && record.Candidate() == nil && !record.Halted() && (verb == plan.Promote || verb == plan.Retry) {
		revision = record.Desired
	}
	request := plan.Request{Verb: verb, Revision: revision.ID, ID: strconv.Itoa(w.api.version)}
	switch verb {
	case plan.Approve:
		request.Step = cmp.Or(plan.StepName(argument), record.Steps.Current.Name)
		set.steps.approved = append(set.steps.approved, string(request.Step))
	case plan.Undo:
		request.To = w.undoTarget(set, record, argument)
	default:
		request.Node = argument
	}
	w.note("user: %s: rollout %s %s", set.name, verb, argument)
	set.noteCommand(verb, argument)
	w.annotate(set, names.Request, request.String())
}

func (w *world) undoTarget(set *daemonSet, record plan.Record, name string) plan.RevisionID {
	if name != "" || w.stored(set) == nil {
		return set.revisionNamed(name)
	}
	if to := record.UndoTarget(daemon.StoredRevisions(w.stored(set), slices.Collect(maps.Values(w.api.revisions.objects)))); to != nil {
		return to.ID
	}
	return ""
}

// restartPods is kubectl rollout restart.
func (w *world) restartPods(set *daemonSet) {
	if stored := w.stored(set); stored != nil {
		w.note("user: %s: kubectl rollout restart", set.name)
		set.restarted = true
		next := stored.DeepCopy()
		next.Spec.Template.Annotations = map[string]string{names.RestartedAt: time.Now().Format(time.RFC3339)}
		set.nameRevision(&next.Spec.Template, "-restarted")
		w.storeDaemonSet(next)
	}
}

// told is an event of the controller's.
type told struct{ about, reason, message string }

type recorder struct{ w *world }

func (r recorder) Event(object runtime.Object, _, reason, message string) {
	e := told{reason: reason, message: message}
	switch o := object.(type) {
	case *appsv1.DaemonSet:
		e.about = o.Name
	case *corev1.ObjectReference:
		e.about = o.Name
	}
	r.w.api.post(func() { r.w.api.told = append(r.w.api.told, e) })
}

func (r recorder) Eventf(object runtime.Object, kind, reason, format string, args ...any) {
	r.Event(object, kind, reason, fmt.Sprintf(format, args...))
}

func (r recorder) AnnotatedEventf(object runtime.Object, _ map[string]string, kind, reason, format string, args ...any) {
	r.Eventf(object, kind, reason, format, args...)
}

func (w *world) hear(e told) {
	if w.broken == "" {
		w.trace = append(w.trace, line{at: time.Since(w.start), told: true, text: func() string { return e.about + ": " + e.reason + ": " + e.message }})
	}
	if set := w.set(e.about); set != nil {
		w.checkEvent(set, e)
		w.checkStepEvent(set, e)
	}
}

type noRegistry struct{ prometheus.Registerer }

func (noRegistry) Register(prometheus.Collector) error  { return nil }
func (noRegistry) MustRegister(...prometheus.Collector) {}
