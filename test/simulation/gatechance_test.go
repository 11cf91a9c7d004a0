package simulation

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// playGateSeed runs a fleet of two pools under rules and regating. It mixes what happens to
// nodes with releases, and ends with an outage whose right result is known.
func playGateSeed(w *world) {
	c := &chance{world: w, deadline: pick(w, time.Minute, 3*time.Minute), stormy: true}
	w.builtin, w.jittery = !w.oneIn(3), true
	set := w.addSet("agent")
	// Reboots can look like a release's fault, and the other seeds judge verdicts.
	set.critical, set.undecidable, set.pool = w.oneIn(2), true, pick(w, "", "", "a")
	c.newImage(set, sound)
	c.chooseSettings(set)
	set.render()
	if !w.oneIn(4) {
		w.useRules()
	} else {
		w.gate.IfIneligible = config.IneligibleSkip
	}
	if w.oneIn(5) {
		w.gate.OnTimeout, w.gate.SchedulingTimeout.Duration, w.gate.ReadinessTimeout.Duration = config.TimeoutRemove, 30*time.Second, time.Minute
	} else {
		c.chooseRegate()
	}
	w.note("start: built-in controller: %t; gate: %s", w.builtin, patch.JSON(w.gate))
	w.after(pick(w, 0, 0, time.Minute), w.installPlugin)
	for range 2 + w.IntN(5) {
		c.joinLateNode()
	}
	w.startController()
	w.pass(pick(w, 0, 2*time.Minute, 2*time.Minute))
	for range 3 + w.IntN(10) {
		c.disturbGate(set)
		w.pass(pick(w, 5*time.Millisecond, time.Second, 10*time.Second, 40*time.Second, 3*time.Minute))
		w.checkPrompt()
	}

	w.pass(max(time.Until(w.bypassEnd), time.Minute))
	for _, n := range w.nodes {
		n.noGPU, n.plugin.broken = false, false
		w.setTaints(n, n.without())
	}
	c.calmDown()
	if w.gate.Regate.AfterUnready.Duration > 0 {
		c.tryOutage(set)
	}
	c.checkQuiet()
}

func (c *chance) chooseRegate() {
	w := c.world
	w.regateEditedAt = time.Now()
	w.gate.Regate = config.Regate{
		AfterReboot: w.oneIn(2), AfterUnready: metav1.Duration{Duration: pick(w, 0, 15*time.Second, 15*time.Second, 2*time.Minute)},
		MaxNodes: intstr.Parse(pick(w, "10%", "50%", "2", "100%")),
	}
}

// joinLateNode adds a node whose labels and GPU may come after it has registered.
func (c *chance) joinLateNode() {
	m, taints := c.someMachine(), []corev1.Taint{c.gate.Taint}
	m.noGPU = c.oneIn(2)
	if c.oneIn(2) {
		taints = append(taints, uninitialized)
	}
	c.joinNode(m, taints...)
	n := c.nodes[len(c.nodes)-1]
	c.after(pick(c.world, time.Second, 20*time.Second, 50*time.Second), func() { c.label(n) })
	c.after(pick(c.world, time.Second, 40*time.Second), func() { c.setGPU(n, true) })
}

func (w *world) setGPU(n *node, works bool) {
	if w.node(n.Name) == n {
		w.note("world: the GPU of %s works: %t", n.Name, works)
		n.noGPU = !works
		w.setTaints(n, n.without())
	}
}

func (c *chance) disturbGate(set *daemonSet) {
	w, n := c.world, pick(c.world, c.nodes...)
	switch roll := w.IntN(22); {
	case roll < 4:
		w.reboot(n, pick(w, time.Second, 5*time.Second, 30*time.Second))
		// Some provisioners put the taint back themselves.
		if w.oneIn(3) {
			w.setTaint(n, w.gate.Taint, true)
		}
	case roll < 7:
		n.sick, n.bad = !n.sick, !n.sick
		w.note("world: %s sick: %t", n.Name, n.sick)
		w.nodeChanged(n)
	case roll < 9:
		n.plugin.broken = !n.plugin.broken
		w.nodeChanged(n)
	case roll < 10:
		w.replacePlugin(n)
	case roll < 11:
		w.setGPU(n, n.noGPU)
	case roll < 14:
		c.newImage(set, pick(w, sound, sound, crashes, missing))
		c.apply(set)
	case roll < 16:
		c.hinderController()
	case roll < 17:
		c.passingFault(set)
	case roll < 18:
		if c.joinLateNode(); w.oneIn(2) {
			w.restartController(2 * time.Minute)
			w.disturbedAt = time.Now().Add(2 * time.Minute)
		}
	case roll < 19 && w.gate.OnTimeout == config.TimeoutKeep:
		c.chooseRegate()
		w.note("user: regate: %s", patch.JSON(w.gate.Regate))
		w.edit()
	case roll < 20:
		w.bypass(pick(w, 20*time.Second, 5*time.Minute))
	case roll < 21:
		w.openByHand(n)
	default:
		w.setDead(n, !n.dead)
	}
}

// tryOutage makes every Agent unready in a fleet that is in order. Exactly as many nodes
// as the limit allows must be gated, also after a restart, and all must open afterwards.
func (c *chance) tryOutage(set *daemonSet) {
	w := c.world
	w.pass(set.rollout.Watch.Duration + 2*c.deadline + 3*time.Minute)
	w.note("world: every Agent is unready")
	lasting := w.gate.Regate.AfterUnready.Duration + 2*reaction
	w.faults.outage = time.Now().Add(3 * lasting)
	w.tendAll()
	for range 2 {
		if w.pass(lasting); w.countRegated() != min(w.regateLimit(), len(w.nodes)) {
			w.breaks("Regate", "%d of %d nodes are gated in an outage, and the limit is %d", w.countRegated(), len(w.nodes), w.regateLimit())
		}
		w.restartController(0)
	}
	if left := w.passUntil(lasting+time.Minute, func() string { return w.lagging(func(*node) bool { return true }) }); left != "" {
		w.breaks("Prompt", "after the outage, still waiting for %s", left)
	}
}
