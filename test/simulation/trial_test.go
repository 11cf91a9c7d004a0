package simulation

import (
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// trial makes one release on a fleet that is in order, and checks Fair, Caught and Restored by how it ends.
func (c *chance) trial(size int) {
	w := c.world
	set := w.addSet(pick(w, "agent", "csi"))
	if set.name == "csi" {
		w.gate.CSIDrivers = []string{driver}
	}
	for range size {
		c.joinNode(c.someMachine(), w.gate.Taint)
	}
	c.newImage(set, sound)
	c.chooseSettings(set)
	c.chooseStaging(set)
	set.critical = w.oneIn(2)
	set.render()
	w.startController()
	c.converge("Convergence", func(*node) bool { return true })
	w.pass(time.Minute)
	// A release that finds no pod running would skip its steps.
	if c.staged {
		w.pass(c.deadline)
	}

	previous := set.image
	switch w.IntN(4) {
	case 0:
		c.tryBadRelease(set, previous)
	case 1:
		c.tryPickyRelease(set, previous)
	default:
		c.tryGoodRelease(set, previous)
	}
}

// meanwhile has a few things happen at some time during a release.
func (c *chance) meanwhile(actions ...func()) {
	for range c.IntN(3) {
		c.after(time.Duration(c.Int64N(int64(pick(c.world, 5*time.Second, c.deadline, 2*c.deadline)))), pick(c.world, actions...))
	}
}

func (c *chance) expect(promise string, left func() string) {
	c.pass(2 * c.deadline) // for what happens meanwhile
	helped := func() string {
		c.helpSteps(c.sets[0])
		return left()
	}
	if still := c.passUntil(c.patience(), helped); still != "" {
		c.breaks(promise, "%s", still)
	}
}

// expectPods names the first node that lacks the pod that it should have. An empty image asks for nothing.
func (c *chance) expectPods(set *daemonSet, phase plan.Phase, wanted func(*node) string) string {
	got, message := c.phase(set)
	for _, n := range c.nodes {
		switch image := wanted(n); {
		case image != "" && !c.serves(set, n, image):
			return fmt.Sprintf("%s should serve on %s (%s: %s)", image, n.Name, got, message)
		case image != "" && n.has(c.gate.Taint.Key):
			return n.Name + " should be open"
		}
	}
	if got != phase {
		return fmt.Sprintf("the phase should be %s, and is %s: %s", phase, got, message)
	}
	return ""
}

// tryGoodRelease has faulty nodes, fewer than the budget and than half of the fleet. The release must
// complete with no help, and a full node must keep a working pod.
func (c *chance) tryGoodRelease(set *daemonSet, previous string) {
	w := c.world
	set.budget, set.cpu = intstr.FromInt32(3), 700
	for range min(w.IntN(3), (len(w.nodes)-1)/2) {
		switch n := pick(w, w.nodes...); w.IntN(8) {
		case 0:
			n.bad = true
		case 1:
			n.bad, n.sick = true, true
		case 2:
			n.room = 600
		case 3:
			n.stuck = true
		case 4:
			n.stop = c.deadline * 3 / 2
		case 5:
			n.crashesAfter = pick(w, 10*time.Second, c.deadline/2, c.deadline*3/2)
		case 6:
			n.wearsOut = n.start + pick(w, 10*time.Second, c.deadline/2, c.deadline*3/2)
		default:
			w.after(time.Duration(w.IntN(3000))*time.Millisecond, func() { w.setDead(n, true) })
		}
	}
	for _, n := range w.nodes {
		w.note("world: %s: %+v", n.Name, n.machine)
	}
	w.tendAll()
	w.pass(pick(w, 0, time.Minute))
	c.newImage(set, sound)
	c.apply(set)
	c.meanwhile(c.hinderController, func() { c.passingFault(set) }, func() { c.joinNode(c.someMachine(), w.gate.Taint) })
	if c.staged {
		c.meanwhile(c.silenceMonitor, c.hinderController)
	}
	c.expect("Skip", func() string {
		if phase, _ := c.phase(set); set.undecidable && (phase == plan.PhaseRolledBack || phase == plan.PhaseComplete) {
			c.restless = true
			return ""
		}
		return c.expectPods(set, plan.PhaseComplete, func(n *node) string {
			switch {
			case n.failsPods() || n.stuck || n.dead:
				return ""
			case n.room < set.cpu:
				return previous
			default:
				return set.image
			}
		})
	})
	// A full node is tried again now and then, and so is a bad one under surge.
	c.restless = c.restless || slices.ContainsFunc(w.nodes, func(n *node) bool { return n.failsPods() || n.room < allocatable }) || c.lasts(c.calmAt)
}

// tryBadRelease fails on every node. It must be rolled back.
func (c *chance) tryBadRelease(set *daemonSet, previous string) {
	flaws := []flaw{crashes, late, missing, refused}
	if set.name == "csi" {
		flaws = append(flaws, noDriver)
	}
	if staging := set.rollout.Staged(); len(staging.Checks) > 0 && (len(staging.Steps) > 0 || set.rollout.CanaryNodes != intstr.FromInt32(0)) {
		flaws = append(flaws, leaks, leaks)
	}
	c.newImage(set, pick(c.world, flaws...))
	prePulled := set.rollout.PrePull && !slices.ContainsFunc(c.nodes, func(n *node) bool { return n.podLimit })
	set.rollout.MaxFailed = intstr.Parse(pick(c.world, "0", "1%", "10%"))
	// The kubelet's back-off makes a late crash slow to show, and a restart of ours starts each deadline again.
	set.rollout.Watch.Duration = time.Hour
	c.apply(set)
	c.meanwhile(c.hinderController, func() { c.joinNode(c.someMachine(), c.gate.Taint) })
	c.expect("Caught", func() string {
		return c.expectPods(set, plan.PhaseRolledBack, func(*node) string { return previous })
	})
	if prePulled && set.flaws[set.image] == missing && set.lost.Len() > 0 {
		c.breaks("PrePull", "a missing image has cost %v a Ready pod", set.lost.UnsortedList())
	}
}

// tryPickyRelease fails only on nodes that join after it is complete. They must
// open on the previous revision, and the release must fall if they are too many.
func (c *chance) tryPickyRelease(set *daemonSet, previous string) {
	w := c.world
	allowed, odd := w.IntN(3), 1+w.IntN(min(3, len(w.nodes)))
	set.rollout.MaxFailed, set.rollout.Watch.Duration = intstr.FromInt(allowed), 2*time.Hour
	c.newImage(set, picky)
	c.apply(set)
	c.converge("Convergence", func(*node) bool { return true })
	w.pass(time.Minute)
	for range odd {
		m := c.someMachine()
		m.odd = true
		c.joinNode(m, w.gate.Taint)
	}
	c.meanwhile(c.hinderController, func() { c.disturbPod(set) })
	if odd > allowed {
		c.expect("Caught", func() string {
			return c.expectPods(set, plan.PhaseRolledBack, func(*node) string { return previous })
		})
		return
	}
	c.expect("Restored", func() string {
		return c.expectPods(set, plan.PhaseComplete, func(n *node) string { return map[bool]string{true: previous, false: set.image}[n.odd] })
	})
}
