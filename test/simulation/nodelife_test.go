package simulation

// What happens to a node after it has joined, and what a person does to its gate.

import (
	"fmt"
	"maps"
	"slices"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
)

var uninitialized = corev1.Taint{Key: "node.cloudprovider.kubernetes.io/uninitialized", Effect: corev1.TaintEffectNoSchedule}

// label is the cloud provider's doing, for a node that joined without its labels.
func (w *world) label(n *node) {
	if w.node(n.Name) == n && n.has(uninitialized.Key) {
		w.note("world: %s gets its labels", n.Name)
		next := *n.Node
		next.Labels = map[string]string{"pool": n.pool}
		n.Node, n.startedAt = &next, time.Now()
		w.setTaint(n, uninitialized, false)
	}
}

// reboot is over before anybody notices that the node was away. The kubelet reports the
// new boot ID at once, and its pods, which are starting again, only after a while.
func (w *world) reboot(n *node, reportsAfter time.Duration) {
	if n.dead || w.node(n.Name) != n {
		return
	}
	// No machine is back within a second of its last report, and the apiserver's times could not order the two.
	if w.reportedWithin(n, time.Second) {
		w.after(time.Second, func() { w.reboot(n, reportsAfter) })
		return
	}
	w.note("world: %s reboots", n.Name)
	// The pods' status does not show it yet, but they are down from now on, and through any reboot that follows soon.
	if !w.lasts(n.reportsAt.Add(n.start + reaction)) {
		n.downAt = time.Now()
	}
	n.bootID, n.rebootedAt, n.reportsAt, n.passedSinceReboot = fmt.Sprint("boot-", w.api.version), time.Now(), time.Now().Add(reportsAfter), false
	up := n.reportsAt.Add(n.start + time.Second)
	n.plugin.readyAt = up
	for _, set := range w.sets {
		for _, p := range set.pods[n.Name] {
			p.unreadyUntil = up
		}
	}
	w.setTaints(n, n.without())
	w.at(n.reportsAt, func() { w.nodeChanged(n) })
}

func (w *world) reportedWithin(n *node, d time.Duration) bool {
	return slices.ContainsFunc(w.sets, func(set *daemonSet) bool {
		return slices.ContainsFunc(set.pods[n.Name], func(p *pod) bool { return time.Since(p.shownSince) < d })
	})
}

// patchNode serves a patch of the controller's.
func (w *world) patchNode(n *node, body *corev1.Node) {
	gated, stays := n.has(w.gate.Taint.Key), w.gate.Closes(body)
	switch {
	case gated && !stays:
		w.note("gate: opens %s", n.Name)
		w.checkOpening(n, body.Spec.Taints)
		w.noteOutrun(n)
		n.regated, n.passedSinceReboot, n.openedByHand = false, true, false
	case stays && !gated:
		w.note("gate: gates %s again", n.Name)
		w.checkRegating(n, body.Spec.Taints)
		n.gatedAt, n.regated = time.Now(), true
	default:
		w.note("gate: annotates %s: %v", n.Name, body.Annotations)
	}
	w.annotateNode(n, body.Annotations)
	w.setTaints(n, body.Spec.Taints)
}

// annotateNode removes those annotations that have no value. It does not publish the node.
func (w *world) annotateNode(n *node, annotations map[string]string) {
	next := *n.Node
	next.Annotations = maps.Clone(merge(next.Annotations, annotations))
	maps.DeleteFunc(next.Annotations, func(_, value string) bool { return value == "" })
	n.Node = &next
}

// openByHand is kubectl taint, on a node that was gated again.
func (w *world) openByHand(n *node) {
	if !n.regated || !n.has(w.gate.Taint.Key) {
		return
	}
	w.note("user: removes the gate of %s", n.Name)
	n.regated, n.openedByHand = false, true
	for _, set := range w.sets {
		set.racedAt[n.Name] = time.Now()
	}
	w.setTaint(n, w.gate.Taint, false)
	w.followOpenedByHand(n)
}

// followOpenedByHand notes when all the node's pods may have been seen Ready, which ends the effect of opening it.
func (w *world) followOpenedByHand(n *node) {
	ready := !w.needsGPU(n) || n.plugin.history.seemsReady()
	for _, set := range w.awaited(n) {
		ready = ready && n.readiness(set).seemsReady()
	}
	if n.openedByHand = n.openedByHand && !ready; n.openedByHand && w.node(n.Name) == n {
		w.after(reaction/2, func() { w.followOpenedByHand(n) })
	}
}

func (w *world) bypass(d time.Duration) {
	w.note("user: gate bypass --for %s", d)
	w.bypassAt, w.bypassEnd = time.Now(), time.Now().Add(d).Truncate(time.Second)
	w.tellBypass()
}

func (w *world) tellBypass() {
	stored := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{names.BypassUntil: w.bypassEnd.Format(time.RFC3339)}}}
	if c := w.controller; c != nil && c.store.NoteBypass(stored) {
		c.gate.InputChanged()
		synctest.Wait()
	}
}
