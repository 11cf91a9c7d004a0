package simulation

// The built-in controller, the scheduler and the kubelets. Each function reports whether it did anything.

import (
	"slices"
	"strconv"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	extensions "k8s.io/api/extensions/v1beta1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// builtinDelay is how long a create can sit in the built-in controller's rate limiter.
const builtinDelay = 8 * time.Second

// syncBuiltin is one sync of an OnDelete DaemonSet. Without the built-in
// controller, only the revision is recorded, as ours would.
func (w *world) syncBuiltin(set *daemonSet) bool {
	if len(set.queued) > 0 {
		return false
	}
	before, seen := w.version, set.observed == set.generation
	set.history[set.hash()], set.observed = set.stored.Revision, set.generation
	if !w.builtin {
		return !seen
	}
	for _, n := range w.nodes {
		owned := slices.DeleteFunc(w.podsOn(set, n.Name), func(p *pod) bool { return p.Controller.UID != set.uid() })
		fit := set.storedConstraints(w.gate).Check(&n.Node.Node)
		if fit.Start && len(owned) == 0 && set.stored.flaw != refused {
			w.queueBuiltinCreate(set, n.Name)
		}
		owned = slices.DeleteFunc(owned, func(p *pod) bool { return p.Terminating() })
		// It keeps the oldest of the bound pods.
		slices.SortStableFunc(owned, func(a, b *pod) int { return rank(!a.Bound) - rank(!b.Bound) })
		kept := false
		for _, p := range owned {
			switch {
			case p.Terminal() && w.now.Sub(p.born) < time.Second:
			case fit.Stay && !p.Terminal() && !kept:
				kept = true
			default:
				w.note("built-in", "deletes %s", p.UID)
				w.deletePod(p)
			}
		}
	}
	// The pod collector sees to pods whose node is gone.
	for _, p := range slices.Clone(w.pods) {
		if p.set == set && w.node(p.Node) == nil {
			w.removePod(p)
		}
	}
	return !seen || w.version != before || len(set.queued) > 0
}

func rank(holds bool) int {
	if holds {
		return 1
	}
	return 0
}

func (w *world) queueBuiltinCreate(set *daemonSet, node string) {
	r, hash, generation, passesGate := set.stored, set.hash(), set.generation, set.passesGate
	set.queuedAt, set.queued = w.now, append(set.queued, func() {
		p := w.createPod(set, r, node, func(v *view.Pod) {
			v.Labels[appsv1.ControllerRevisionHashLabelKey], v.Labels[extensions.DaemonSetTemplateGenerationKey] = hash, strconv.Itoa(generation)
			if passesGate {
				v.Tolerations = append(slices.Clip(v.Tolerations), w.gate.Toleration())
			}
		})
		w.note("built-in", "creates %s", p.UID)
	})
}

func (w *world) landBuiltinCreate(set *daemonSet) bool {
	if len(set.queued) == 0 {
		return false
	}
	create := set.queued[0]
	set.queued = set.queued[1:]
	create()
	return true
}

// tendPod takes a pod one step further.
func (w *world) tendPod(p *pod) bool {
	n := w.node(p.Node)
	switch {
	case n == nil || p.Waits || p.Terminal():
		return false
	case !p.Bound:
		return w.schedule(p, n)
	case n.Dead:
		return false
	case p.Terminating():
		w.note("kubelet", "has stopped %s", p.UID)
		w.removePod(p)
	case p.release.flaw == rejected:
		w.note("kubelet", "rejects %s", p.UID)
		w.changePod(p, func(v *view.Pod) { v.Phase, v.Trouble, v.Message = corev1.PodFailed, view.Ended, "OutOfcpu" })
	case p.Started.IsZero():
		w.changePod(p, func(v *view.Pod) { v.Phase, v.Started = corev1.PodRunning, w.stamp() })
	case p.release.flaw == crashes && p.Trouble == view.NoTrouble:
		w.note("kubelet", "%s crash-loops", p.UID)
		w.changePod(p, func(v *view.Pod) { v.Trouble, v.Message = view.CrashLooping, "CrashLoopBackOff" })
	case p.release.flaw == sound && !p.Ready:
		w.note("kubelet", "%s is Ready", p.UID)
		w.changePod(p, func(v *view.Pod) { v.Ready, v.Changed = true, w.stamp() })
		w.sawReady(p, n)
	case p.Ready && p.set == w.sets[len(w.sets)-1] && !n.registered:
		n.registered = true
	default:
		return false
	}
	return true
}

func (w *world) schedule(p *pod, n *node) bool {
	spec := corev1.PodSpec{NodeSelector: p.release.Template.Spec.NodeSelector, Tolerations: p.Tolerations}
	why := ""
	if !scheduling.For(&spec).Check(&n.Node.Node).Start {
		why = "untolerated taint"
	}
	if n.full && slices.ContainsFunc(w.podsOn(p.set, n.Name), func(other *pod) bool { return other.Bound && !other.Terminal() }) {
		why = "Insufficient cpu"
	}
	switch {
	case why == "":
		w.changePod(p, func(v *view.Pod) { v.Bound, v.Trouble, v.Message = true, view.NoTrouble, "" })
	case why != p.Message:
		w.note("scheduler", "%s: %s", p.UID, why)
		w.changePod(p, func(v *view.Pod) { v.Trouble, v.Message = view.Unschedulable, why })
	default:
		return false
	}
	return true
}
