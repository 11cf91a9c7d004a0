package simulation

// Pre-pull pods, and what the scheduler and the kubelets do with them.

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// puller is a pre-pull pod. It is in no DaemonSet's list of pods, and the built-in controller ignores it.
type puller struct {
	*corev1.Pod
	set     *daemonSet
	label   string
	shown   condition
	boundAt time.Time
	gone    bool
}

const (
	pullerPrefix           = "pull-"
	pulledImage  condition = "pulled"
)

func isPuller(p *corev1.Pod) bool { return strings.HasPrefix(p.GenerateName, pullerPrefix) }

func (w *world) puller(stored *corev1.Pod) *puller {
	return find(w.pullers, func(p *puller) bool { return p.UID == stored.UID })
}

func (w *world) createPuller(object *corev1.Pod) *corev1.Pod {
	p := &puller{Pod: object, set: w.setOf(object)}
	p.label = fmt.Sprintf("%s/%s/pull-%s", p.set.name, nodeOf(object), image(object))
	w.note("controller: creates %s", p.label)
	w.checkTurn(p.set, object, p.label)
	object.Status.Phase = corev1.PodPending
	p.set.quota.used += cpuOf(&object.Spec)
	w.pullers = append(w.pullers, p)
	w.api.pods.put(object)
	w.after(w.delay(), func() { w.tendPuller(p) })
	return object
}

func (w *world) changePuller(p *puller, change func(*corev1.Pod)) {
	next := *p.Pod
	change(&next)
	p.Pod = w.api.pods.put(&next)
}

func (w *world) deletePuller(p *puller, atOnce bool) {
	w.note("controller: deletes %s", p.label)
	if atOnce || p.Spec.NodeName == "" {
		w.removePuller(p)
		return
	}
	w.changePuller(p, func(pod *corev1.Pod) { pod.DeletionTimestamp = new(stamp(time.Now())) })
	w.after(w.delay(), func() { w.tendPuller(p) })
}

func (w *world) removePuller(p *puller) {
	p.gone, p.set.quota.used = true, p.set.quota.used-cpuOf(&p.Spec)
	w.pullers = slices.DeleteFunc(w.pullers, func(other *puller) bool { return other == p })
	w.api.pods.remove(new(*p.Pod))
}

func (w *world) tendPuller(p *puller) {
	n := w.node(nodeOf(p.Pod))
	switch {
	case p.gone || n == nil:
	case p.Spec.NodeName == "":
		w.schedulePuller(p, n)
	case n.dead || p.DeletionTimestamp != nil && n.stuck:
	case p.DeletionTimestamp != nil:
		w.removePuller(p)
	case p.shown != pulledImage:
		state, until := w.pull(p, n)
		if w.reportPuller(p, n, state); !until.IsZero() {
			w.at(until, func() { w.tendPuller(p) })
		}
	}
}

func (w *world) schedulePuller(p *puller, n *node) {
	used, why := cpuOf(&p.Spec), ""
	for _, other := range p.set.pods[n.Name] {
		if other.started() {
			used += cpuOf(&other.Spec)
		}
	}
	switch start, _ := fits(&p.Spec, n); {
	case !start:
		why = "untolerated taint"
	case n.podLimit:
		why = "Too many pods"
	case cpuOf(&p.Spec) > 0 && used > n.room:
		why = "Insufficient cpu"
	default:
		p.boundAt = time.Now()
		w.changePuller(p, func(pod *corev1.Pod) { pod.Spec.NodeName, pod.Status.Conditions = n.Name, nil })
		w.tendPuller(p)
		return
	}
	w.changePuller(p, func(pod *corev1.Pod) { pod.Status.Conditions = unschedulable(why) })
}

// pull is how far the pull is now, and when time alone may change that.
func (w *world) pull(p *puller, n *node) (condition, time.Time) {
	switch wanted := image(p.Pod); {
	// No sandbox starts there.
	case n.bad:
		return starting, time.Time{}
	case w.lasts(w.faults.credentials):
		return notFound, w.faults.credentials
	case slices.Contains(n.images, wanted):
		return pulledImage, time.Time{}
	case n.noRegistry:
		return pullTimesOut, time.Time{}
	case w.lasts(w.faults.registry):
		return pullTimesOut, w.faults.registry
	case p.set.flaws[wanted] == missing:
		w.noteFailure(p.set, wanted, n.Name)
		return notFound, time.Time{}
	case w.lasts(p.boundAt.Add(n.pull)):
		return starting, p.boundAt.Add(n.pull)
	default:
		return pulledImage, time.Time{}
	}
}

func (w *world) reportPuller(p *puller, n *node, state condition) {
	if state == p.shown {
		return
	}
	w.note("kubelet: %s: %s", p.label, state)
	p.shown = state
	waiting := waitingStates[state]
	if state == pulledImage {
		n.images, waiting.Reason = append(n.images, image(p.Pod)), "CreateContainerConfigError"
	}
	w.changePuller(p, func(pod *corev1.Pod) {
		pod.Status.ContainerStatuses = []corev1.ContainerStatus{{State: corev1.ContainerState{Waiting: &waiting}}}
	})
}
