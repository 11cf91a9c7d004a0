package simulation

// Pods, and what admission, the scheduler and the kubelets do with them.

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	daemonutil "k8s.io/kubernetes/pkg/controller/daemon/util"
)

// condition is what a kubelet reports of a pod.
type condition string

const (
	unreported   condition = ""
	starting     condition = "starting"
	running      condition = "Ready"
	unready      condition = "unready"
	crashing     condition = "crashing"
	cannotStart  condition = "cannot start"
	notFound     condition = "image not found"
	pullTimesOut condition = "registry unreachable"
	failed       condition = "failed"
	stopped      condition = "stopped"
)

type pod struct {
	*corev1.Pod
	set         *daemonSet
	node, label string
	// ours pods were created by the controller: to surge, to wait behind a scheduling gate, or else to fill a node.
	ours, surged, waited bool
	gone, tending        bool
	// duplicate marks the built-in controller's pod after a late hand-over, if our cache shows it soon enough to count it.
	duplicate bool

	born, bound, handedOver, deleted, wakeAt time.Time
	shown                                    condition
	shownSince                               time.Time
	ran, wasAvailable                        bool
	// doomed pods are being deleted by the request that is being checked.
	doomed   bool
	restarts int32
	// These end a single crash, and a moment of unreadiness.
	crashedUntil, unreadyUntil time.Time
}

func image(p *corev1.Pod) string { return p.Spec.Containers[0].Image }
func cpuOf(spec *corev1.PodSpec) int64 {
	return spec.Containers[0].Resources.Requests.Cpu().MilliValue()
}

func nodeOf(p *corev1.Pod) string {
	name, _ := daemonutil.GetTargetNodeName(p) // each has one
	return name
}

func terminal(p *corev1.Pod) bool {
	return p.Status.Phase == corev1.PodFailed || p.Status.Phase == corev1.PodSucceeded
}

func (p *pod) flaw() flaw     { return p.set.flaws[image(p.Pod)] }
func (p *pod) terminal() bool { return terminal(p.Pod) }
func (p *pod) waits() bool    { return len(p.Spec.SchedulingGates) > 0 }
func (p *pod) started() bool  { return p.Spec.NodeName != "" && !p.terminal() }
func (p *pod) serving() bool  { return p.shown == running && p.DeletionTimestamp == nil && !p.doomed }
func (p *pod) held() bool {
	return len(p.OwnerReferences) > 0 && p.OwnerReferences[0].Kind == "PodTemplate"
}

func (w *world) setOf(p *corev1.Pod) *daemonSet {
	return w.set(strings.TrimSuffix(strings.TrimPrefix(p.GenerateName, pullerPrefix), "-"))
}

func (w *world) pod(stored *corev1.Pod) *pod {
	return find(w.setOf(stored).pods[nodeOf(stored)], func(p *pod) bool { return p.UID == stored.UID })
}

// quota limits the CPU that a DaemonSet's pods request. It has none if hard is 0.
type quota struct {
	hard, used int64
	wasSet     bool
}

func (w *world) admit(p *corev1.Pod) error {
	set := w.setOf(p)
	forbidden := func(why string) error {
		return apierrors.NewForbidden(schema.GroupResource{Resource: "pods"}, p.Name, errors.New(why))
	}
	switch {
	case w.lasts(w.faults.admission):
		return apierrors.NewInternalError(errors.New(`failed calling webhook "policy": connection refused`))
	case set.flaws[image(p)] == refused:
		w.noteFailure(set, image(p), nodeOf(p))
		return forbidden("violates PodSecurity")
	case set.quota.hard > 0 && set.quota.used+cpuOf(&p.Spec) > set.quota.hard:
		return forbidden("exceeded quota: cpu")
	default:
		return nil
	}
}

// freeQuota takes a moment, as the quota controller does.
func (w *world) freeQuota(p *pod) {
	w.after(20*time.Millisecond, func() { p.set.quota.used -= cpuOf(&p.Spec) })
}

func (w *world) createPod(object *corev1.Pod, ours bool) *pod {
	set := w.setOf(object)
	set.created++
	set.quota.used += cpuOf(&object.Spec)
	object.Status.Phase = corev1.PodPending
	p := &pod{Pod: object, set: set, node: nodeOf(object), ours: ours, born: time.Now()}
	p.label, p.waited, p.surged = fmt.Sprintf("%s/%s/%s#%d", set.name, p.node, image(object), set.created), p.waits(), p.held() && !p.waits()
	w.note("%s: creates %s: held %t, waits %t", map[bool]string{true: "controller", false: "built-in"}[ours], p.label, p.held(), p.waits())
	if ours {
		w.checkCreate(p)
		if p.held() {
			w.checkTurn(set, object, p.label)
		}
	} else {
		w.checkBuiltinCreate(p)
	}
	set.brought.Insert(p.node + " " + image(object))
	if object.Spec.NodeName != "" {
		p.bound = time.Now()
		w.checkAlone(p)
	}
	set.pods[p.node] = append(set.pods[p.node], p)
	w.api.pods.put(object)
	w.builtinSeesPod(p, false)
	w.tendSoon(p)
	return p
}

// changePod gives change a shallow copy.
func (w *world) changePod(p *pod, change func(*corev1.Pod)) {
	next := *p.Pod
	change(&next)
	p.Pod = w.api.pods.put(&next)
	w.noteReadiness(p.set, p.node)
	w.builtinSeesPod(p, false)
}

func (w *world) deletePod(p *pod) {
	switch {
	case p.gone:
	case !p.started():
		w.removePod(p)
	case p.DeletionTimestamp == nil:
		p.set.notePodState(p)
		p.deleted = time.Now()
		w.changePod(p, func(pod *corev1.Pod) { pod.DeletionTimestamp = new(stamp(time.Now())) })
		w.tendSoon(p)
	}
}

func (w *world) removePod(p *pod) {
	if p.gone {
		return
	}
	w.note("apiserver: %s is gone", p.label)
	p.gone = true
	if !p.terminal() {
		w.freeQuota(p)
	}
	p.set.goneAt[p.node] = time.Now()
	if p.held() {
		p.set.heldGoneAt[p.node] = time.Now()
	}
	p.set.pods[p.node] = slices.DeleteFunc(slices.Clone(p.set.pods[p.node]), func(other *pod) bool { return other == p })
	w.api.pods.remove(new(*p.Pod))
	w.noteReadiness(p.set, p.node)
	w.builtinSeesPod(p, true)
	if n := w.node(p.node); n != nil {
		w.updateDrivers(n, p.set)
		for _, other := range p.set.pods[p.node] {
			w.tendSoon(other)
		}
	}
}

func (w *world) tendSoon(p *pod) {
	if !p.tending {
		p.tending = true
		w.after(w.delay(), func() {
			p.tending = false
			w.tend(p)
		})
	}
}

func (w *world) tendAt(t time.Time, p *pod) {
	if !t.Equal(p.wakeAt) {
		p.wakeAt = t
		w.at(t, func() { w.tend(p) })
	}
}

// tend takes a pod one step further.
func (w *world) tend(p *pod) {
	n := w.node(p.node)
	switch {
	case p.gone || n == nil || p.waits():
	case p.Spec.NodeName == "":
		w.schedule(p, n)
	case n.dead || w.lasts(n.reportsAt) || p.DeletionTimestamp != nil && n.stuck:
	case p.DeletionTimestamp != nil && time.Now().Before(p.deleted.Add(n.stop)):
		w.tendAt(p.deleted.Add(n.stop), p)
	case p.DeletionTimestamp != nil:
		// A kubelet reports the pod's end before it removes the pod.
		if n.stop > 0 && !p.terminal() {
			w.report(p, n, stopped)
		}
		w.removePod(p)
	case p.terminal():
	default:
		state, until := w.conduct(p, n)
		if w.report(p, n, state); !until.IsZero() {
			w.tendAt(until, p)
		}
	}
}

func (p *pod) hasRoom(n *node) bool {
	used := cpuOf(&p.Spec)
	for _, other := range p.set.pods[n.Name] {
		if other != p && other.started() {
			used += cpuOf(&other.Spec)
		}
	}
	return used <= n.room
}

func (w *world) schedule(p *pod, n *node) {
	why := ""
	if start, _ := fits(&p.Spec, n); !start {
		why = "untolerated taint"
	} else if !p.hasRoom(n) && n.preempts > 0 {
		w.after(n.preempts, func() { n.room = allocatable; w.tend(p) })
		return
	} else if !p.hasRoom(n) {
		why = "Insufficient cpu"
	}
	switch {
	case why == "":
		w.note("scheduler: binds %s", p.label)
		w.checkAlone(p)
		p.bound = time.Now()
		w.changePod(p, func(pod *corev1.Pod) { pod.Spec.NodeName, pod.Status.Conditions = n.Name, nil })
		w.tendSoon(p)
	case len(p.Status.Conditions) == 0 || p.Status.Conditions[0].Message != why:
		w.note("scheduler: %s: %s", p.label, why)
		w.changePod(p, func(pod *corev1.Pod) { pod.Status.Conditions = unschedulable(why) })
	}
}

func unschedulable(why string) []corev1.PodCondition {
	return []corev1.PodCondition{{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Reason: corev1.PodReasonUnschedulable, Message: why}}
}

// conduct is the pod's condition now, and when time alone may change that.
func (w *world) conduct(p *pod, n *node) (condition, time.Time) {
	const fadesAfter = 20 * time.Minute
	readyFor := n.crashesAfter
	if p.flaw() == late {
		readyFor = 10 * time.Second
	}
	pulled := slices.Contains(n.images, image(p.Pod))
	switch flaw := p.flaw(); {
	case p.shown == unreported && (flaw == rejected || !p.hasRoom(n)):
		return failed, time.Time{}
	case w.lasts(p.bound.Add(n.start)):
		return starting, p.bound.Add(n.start)
	case !p.ran && !pulled && w.lasts(p.bound.Add(n.start+n.pull)):
		return starting, p.bound.Add(n.start + n.pull)
	case !p.ran && n.bad:
		return cannotStart, time.Time{}
	case !p.ran && !pulled && w.lasts(w.faults.registry):
		return pullTimesOut, w.faults.registry
	case !p.ran && flaw == missing:
		return notFound, time.Time{}
	case !p.ran && n.warmUp > 0 && p.shown != unready:
		return unready, time.Now().Add(n.warmUp)
	case !p.ran && n.warmUp > 0 && w.lasts(p.shownSince.Add(n.warmUp)):
		return unready, p.shownSince.Add(n.warmUp)
	case flaw == crashes || flaw == picky && n.odd:
		return crashing, time.Time{}
	case n.sick:
		return unready, time.Time{}
	case w.lasts(w.faults.outage):
		return unready, w.faults.outage
	case w.lasts(p.unreadyUntil):
		return unready, p.unreadyUntil
	case w.lasts(p.crashedUntil):
		return crashing, p.crashedUntil
	case n.wearsOut > 0 && w.lasts(p.bound.Add(n.wearsOut)):
		return running, p.bound.Add(n.wearsOut)
	case n.wearsOut > 0:
		return unready, time.Time{}
	case flaw == fades && w.lasts(p.bound.Add(fadesAfter)):
		return running, p.bound.Add(fadesAfter)
	case flaw == fades:
		w.noteFailure(p.set, image(p.Pod), n.Name)
		return unready, time.Time{}
	case readyFor == 0:
		return running, time.Time{}
	case p.shown != running:
		return running, time.Now().Add(readyFor)
	case w.lasts(p.shownSince.Add(readyFor)):
		return running, p.shownSince.Add(readyFor)
	default:
		p.crashedUntil = time.Now().Add(min(10*time.Second<<min(p.restarts, 5), 5*time.Minute))
		return crashing, p.crashedUntil
	}
}

var waitingStates = map[condition]corev1.ContainerStateWaiting{
	starting:     {Reason: "ContainerCreating"},
	crashing:     {Reason: "CrashLoopBackOff"},
	cannotStart:  {Reason: "CreateContainerError", Message: "read-only file system"},
	notFound:     {Reason: "ErrImagePull", Message: "not found"},
	pullTimesOut: {Reason: "ErrImagePull", Message: "dial tcp: i/o timeout"},
}

// report writes a pod's status, with the times of the kubelet's own clock.
func (w *world) report(p *pod, n *node, state condition) {
	if state == p.shown {
		return
	}
	w.note("kubelet: %s: %s", p.label, state)
	p.set.notePodState(p)
	now := stamp(time.Now().Add(n.skew))
	ready := corev1.PodCondition{Type: corev1.PodReady, Status: corev1.ConditionFalse, LastTransitionTime: now}
	if state == running {
		ready.Status, p.ran = corev1.ConditionTrue, true
		n.images = append(n.images, image(p.Pod))
	}
	if p.shown != unreported && (p.shown == running) == (state == running) {
		ready = p.Status.Conditions[0]
	}
	if p.shown == crashing && state == running {
		p.restarts++
	}
	container := corev1.ContainerStatus{RestartCount: p.restarts}
	status := corev1.PodStatus{Phase: corev1.PodRunning, StartTime: p.Status.StartTime, Conditions: []corev1.PodCondition{ready}}
	if p.shown == unreported {
		status.StartTime = &now
	}
	if waiting, waits := waitingStates[state]; waits {
		container.State.Waiting = &waiting
		if state != crashing {
			status.Phase = corev1.PodPending
		}
	}
	switch state {
	case failed:
		status.Phase, status.Reason = corev1.PodFailed, "OutOfcpu"
		w.freeQuota(p)
	case stopped:
		status.Phase = corev1.PodSucceeded
		w.freeQuota(p)
	default:
	}
	status.ContainerStatuses = []corev1.ContainerStatus{container}
	p.shown, p.shownSince = state, time.Now()
	w.changePod(p, func(pod *corev1.Pod) {
		pod.Status, pod.ManagedFields = status, reportedNow()
	})
	w.updateDrivers(n, p.set)
	w.noteReport(p, n)
}

func reportedNow() []metav1.ManagedFieldsEntry {
	return []metav1.ManagedFieldsEntry{{Subresource: "status", Time: new(stamp(time.Now()))}}
}

// tendAll has every pod looked at again, after a change that concerns them all.
func (w *world) tendAll() {
	for _, n := range w.nodes {
		w.nodeChanged(n)
	}
}
