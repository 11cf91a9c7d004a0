package simulation

// What the gate promises, checked against the truth at each of the controller's patches of a node.

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// readiness is the history of whether a node's pod of one DaemonSet is Ready, as the apiserver shows it.
type readiness struct {
	ready bool
	// since is the last change, and lastDown how long the pod had not been Ready when it last became so.
	since    time.Time
	lastDown time.Duration
	// byRollout is set from when we delete a Ready pod until the next is Ready.
	byRollout bool
}

func (r *readiness) set(ready bool) {
	switch {
	case ready == r.ready:
		return
	case ready:
		r.lastDown, r.byRollout = time.Since(r.since), false
	}
	r.ready, r.since = ready, time.Now()
}

// seemsReady and seemsDownFor allow for what the controller may not have seen yet.
func (r *readiness) seemsReady() bool { return r.ready || time.Since(r.since) < reaction }
func (r *readiness) seemsDownFor(d time.Duration) bool {
	return !r.ready && time.Since(r.since) > d-reaction || r.ready && time.Since(r.since) < reaction && r.lastDown > d-reaction
}

func (w *world) noteReadiness(set *daemonSet, name string) {
	if n := w.node(name); n != nil {
		n.readiness(set).set(slices.ContainsFunc(set.pods[name], func(p *pod) bool {
			return p.shown == running && p.DeletionTimestamp == nil && !p.CreationTimestamp.Before(&n.CreationTimestamp)
		}))
	}
}

// The simulation has one set of rules. They ask for our DaemonSets where these select the
// node, and on pool b for the other team's DaemonSet, a condition and a resource too.
const (
	gpuHealthy corev1.NodeConditionType = "GPUHealthy"
	gpu        corev1.ResourceName      = "example.com/gpu"
)

func (w *world) useRules() {
	everywhere, poolB := config.Rule{}, config.Rule{
		DaemonSets: []config.Key{pluginKey}, Conditions: []config.Condition{{Type: gpuHealthy, Status: corev1.ConditionTrue}}, Resources: []corev1.ResourceName{gpu},
	}
	if err := poolB.Nodes.UnmarshalText([]byte("pool=b")); err != nil {
		panic(err)
	}
	for _, set := range w.sets {
		everywhere.DaemonSets = append(everywhere.DaemonSets, config.Key{Namespace: namespace, Name: set.name})
	}
	w.gate.Rules = []config.Rule{everywhere, poolB}
}

func (w *world) hasRules() bool { return len(w.gate.Rules) > 0 }

// needsGPU goes by the labels that the node is going to have.
func (w *world) needsGPU(n *node) bool { return w.hasRules() && n.pool == "b" }

// awaited lists the DaemonSets of ours that the gate must wait for on a node.
func (w *world) awaited(n *node) []*daemonSet {
	return slices.DeleteFunc(slices.Clone(w.sets), func(set *daemonSet) bool {
		if w.stored(set) == nil || w.gate.IfIneligible != config.IneligibleSkip && !w.hasRules() {
			return false
		}
		pool := w.stored(set).Spec.Template.Spec.NodeSelector["pool"]
		return pool != "" && pool != n.pool || w.lasts(set.storedAt.Add(reaction))
	})
}

// lacks names something that the node waits for, and that the controller cannot have seen.
func (w *world) lacks(n *node) string {
	for _, set := range w.awaited(n) {
		if !n.readiness(set).seemsReady() {
			return "a Ready pod of " + set.name
		}
	}
	// A controller that did not see the reboot believes the pods of a node that is Ready.
	sawReboot := w.controllerSince.Before(n.rebootedAt)
	switch {
	case w.lasts(n.reportsAt) && (sawReboot || n.dead || n.noNetwork) && len(w.awaited(n)) > 0 && !n.passedSinceReboot:
		return "a report of its pods since the reboot"
	case len(w.gate.CSIDrivers) > 0 && !n.everRegistered:
		return "its driver"
	case w.needsGPU(n) && !n.plugin.history.seemsReady():
		return "the other team's pod"
	case w.needsGPU(n) && n.noGPU:
		return "its GPU"
	default:
		return ""
	}
}

// mayTimeOut reports whether some clock can have run out, counting only time in which pods could be placed.
func (w *world) mayTimeOut(n *node) bool {
	scheduling, readiness := w.gate.SchedulingTimeout.Duration, w.gate.ReadinessTimeout.Duration
	neverPlaced := func(set *daemonSet) bool { return set.goneAt[n.Name].IsZero() && len(set.pods[n.Name]) == 0 }
	switch {
	case w.gate.OnTimeout != config.TimeoutRemove || time.Since(n.gatedAt) < min(scheduling, readiness):
		return false
	case !slices.ContainsFunc(w.awaited(n), neverPlaced):
		return true
	// The network plugin may be waiting for the gate.
	case n.has(notReady.Key):
		return !n.has(uninitialized.Key) && min(time.Since(n.gatedAt), time.Since(n.startedAt)) >= 10*time.Minute
	default:
		return !n.has(uninitialized.Key) && time.Since(n.startedAt) >= scheduling && time.Since(w.controllerSince) >= scheduling
	}
}

// checkOpening holds the removal of a taint to Gate.
func (w *world) checkOpening(n *node, left []corev1.Taint) {
	switchedOff := n.regated && n.gatedAt.Before(w.regateEditedAt.Add(reaction))
	switch lacks := w.lacks(n); {
	case !slices.Equal(left, n.without(w.gate.Taint.Key)):
		w.breaks("Gate", "the taints of %s went from %v to %v", n.Name, n.Spec.Taints, left)
	case w.lasts(w.bypassEnd.Add(reaction)):
	case w.gate.DryRun:
		w.breaks("Gate", "%s was opened in a dry run", n.Name)
	case lacks != "" && !w.mayTimeOut(n) && !switchedOff:
		w.breaks("Gate", "%s was opened, and lacks %s", n.Name, lacks)
	}
}

func (w *world) regateLimit() int {
	limit, _ := intstr.GetScaledValueFromIntOrPercent(&w.gate.Regate.MaxNodes, len(w.nodes), false)
	return max(limit, 1)
}

func (w *world) countRegated() int {
	return count(w.nodes, func(n *node) bool { return n.regated && n.has(w.gate.Taint.Key) })
}

// checkRegating holds a taint that we put back to its reasons and to its limit.
func (w *world) checkRegating(n *node, taints []corev1.Taint) {
	settings := w.gate.Regate
	var down []*readiness
	for _, set := range w.sets {
		down = append(down, n.readiness(set))
	}
	if w.needsGPU(n) {
		down = append(down, &n.plugin.history)
	}
	long := settings.AfterUnready.Duration
	downByReboot := time.Since(n.downAt) > long-reaction && time.Since(n.rebootedAt) < long+2*time.Minute
	unready := long > 0 && (downByReboot || slices.ContainsFunc(down, func(r *readiness) bool { return r.seemsDownFor(long) && !r.byRollout }))
	rebooted := settings.AfterReboot && !n.rebootedAt.IsZero() && !n.passedSinceReboot
	switch {
	case !slices.Equal(taints, append(n.without(), w.gate.Taint)):
		w.breaks("Regate", "the taints of %s went from %v to %v", n.Name, n.Spec.Taints, taints)
	case w.lasts(w.regateEditedAt.Add(reaction)):
	case w.lasts(w.bypassEnd) && time.Since(w.bypassAt) > reaction:
		w.breaks("Regate", "%s was gated during a bypass", n.Name)
	case n.openedByHand:
		w.breaks("Regate", "%s was opened by hand, and gated before its pods had been Ready", n.Name)
	case !unready && !rebooted:
		w.breaks("Regate", "%s was gated, though it has not rebooted and no pod has long been down by itself", n.Name)
	case w.countRegated() >= w.regateLimit() && !w.lasts(w.nodeLeftAt.Add(reaction)):
		w.breaks("Regate", "%s was gated, and %d nodes are already", n.Name, w.countRegated())
	}
}

// conditionsHold reports whether everything that any setting could ask of the node has held for a while.
func (w *world) conditionsHold(n *node) bool {
	unserved := func(set *daemonSet) bool {
		return !slices.ContainsFunc(set.pods[n.Name], func(p *pod) bool {
			return p.serving() && time.Since(p.shownSince) > reaction && !p.CreationTimestamp.Before(&n.CreationTimestamp) && len(p.OwnerReferences) > 0
		})
	}
	plugin := n.plugin.history
	hasGPU := !w.needsGPU(n) || !n.noGPU && plugin.ready && time.Since(plugin.since) > reaction
	started := !w.lasts(n.reportsAt.Add(reaction)) && (!w.hasRules() || !n.has(notReady.Key) && !n.has(uninitialized.Key))
	return started && hasGPU && !w.lasts(n.changedAt.Add(reaction)) && !slices.ContainsFunc(w.sets, unserved) && (n.registered || len(w.gate.CSIDrivers) == 0)
}

// checkPrompt finds a node that is gated though its conditions have held for a while.
func (w *world) checkPrompt() {
	// A failed patch of a node backs off for up to ten seconds.
	const patience = reaction + 10*time.Second
	if w.controller == nil || w.gate.DryRun || w.lasts(w.disturbedAt.Add(patience)) {
		return
	}
	for _, n := range w.nodes {
		bypassed := w.lasts(w.bypassEnd) && time.Since(w.bypassAt) > reaction && time.Since(n.gatedAt) > reaction
		if n.has(w.gate.Taint.Key) && (bypassed || w.conditionsHold(n)) {
			w.breaks("Prompt", "%s stays gated, though its conditions hold", n.Name)
		}
	}
}
