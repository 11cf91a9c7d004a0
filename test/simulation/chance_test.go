package simulation

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// chance is a world under seeded chance.
type chance struct {
	*world
	deadline time.Duration
	images   int
	joined   int
	// calmAt is when another passing fault may begin. Two in a row could add up to more than a deadline.
	calmAt time.Time
	stormy bool
	// staged runs have steps, checks, windows and pre-pulls.
	staged bool
	// An impatient user does not wait for the back-off of nodes that were full.
	impatient bool
	// restless is set if the run ends with something that the controller goes on trying.
	restless bool
}

// playSeed has two kinds of run. A storm mixes all faults and commands, and checks what must
// never happen. A trial makes one release whose right end is known, and checks that it gets there.
func playSeed(w *world, staged bool) {
	c := &chance{world: w, staged: staged, deadline: pick(w, time.Minute, time.Minute, 3*time.Minute, 10*time.Minute)}
	w.builtin, w.jittery = !w.oneIn(3), true
	w.note("start: built-in controller: %t", w.builtin)
	size := 1 + w.IntN(5)
	switch {
	case w.oneIn(500):
		size = 40 + w.IntN(61)
	case w.oneIn(30):
		size = 6 + w.IntN(14)
	case staged:
		size += 3
	}
	if w.oneIn(2) {
		c.storm(size)
	} else {
		c.trial(size + 1)
	}
	c.checkQuiet()
}

func (c *chance) someMachine() machine {
	m := healthyMachine()
	m.pool = pick(c.world, "a", "a", "b")
	m.start, m.stop = pick(c.world, 0, 2*time.Second, c.deadline/4), pick(c.world, 0, time.Second, time.Second, 20*time.Second)
	m.skew = pick(c.world, 0, 0, 15*time.Minute, -3*time.Hour)
	c.placeMachine(&m)
	return m
}

func (c *chance) joinNode(m machine, taints ...corev1.Taint) {
	c.joined++
	n := c.join(fmt.Sprint("n", c.joined), m, taints...)
	c.after(time.Duration(c.IntN(5000))*time.Millisecond, func() { c.setDead(n, false) })
}

func (c *chance) newImage(set *daemonSet, f flaw) {
	c.images++
	set.image = fmt.Sprint("v", c.images, f)
	set.flaws[set.image] = f
}

func (c *chance) apply(set *daemonSet) {
	set.render()
	c.note("user: %s: %+v, %+v, %s", set.name, set.release, set.strategy, patch.JSON(set.rollout))
	c.edit()
}

func (c *chance) chooseSettings(set *daemonSet) {
	w, r := c.world, &set.rollout
	set.strategy = strategy{surge: w.oneIn(3), budget: intstr.Parse(pick(w, "1", "1", "2", "30%")), minReady: pick(w, 0, 0, 3*time.Second, 30*time.Second)}
	r.CanaryNodes, r.MaxShrink = intstr.Parse(pick(w, "0", "1", "1", "2", "30%")), intstr.Parse(pick(w, "50%", "100%"))
	r.CanarySoak.Duration, r.ProgressDeadline.Duration = pick(w, 0, 0, 0, 20*time.Second), c.deadline
	r.SurgeFallback = pick(w, config.FallbackSkip, config.FallbackReplace)
	r.MaxFailed, r.Watch.Duration = intstr.Parse(pick(w, "1%", "1%", "1", "10%")), 3*c.deadline
}

// passingFault starts a fault that is no release's, unless another has just been.
func (c *chance) passingFault(set *daemonSet) {
	if c.lasts(c.calmAt) {
		return
	}
	short, long := time.Duration(1+c.Int64N(int64(c.deadline/4))), time.Duration(c.Int64N(int64(3*c.deadline)))
	until := time.Now().Add(pick(c.world, short, long))
	switch p := c.somePod(set); c.IntN(4) {
	case 0:
		c.note("world: every pod is unready for %s", time.Until(until))
		c.faults.outage = until
		c.tendAll()
		c.excuseSmallOutage(until)
	case 1:
		c.note("world: admission refuses every pod for %s", time.Until(until))
		c.faults.admission = until
	case 2:
		c.note("world: the registry is down for %s", time.Until(until))
		c.faults.registry = until
	default:
		until = time.Now().Add(short)
		if p != nil && p.serving() {
			c.note("world: %s crashes once, for %s", p.label, short)
			p.crashedUntil = until
			c.tendSoon(p)
		}
	}
	c.calmAt = until.Add(c.deadline + 2*time.Minute)
}

// excuseSmallOutage gives up Fair where an outage outlasts the deadline, and hits
// so few pods that nobody could tell it from a failure of the new ones.
func (c *chance) excuseSmallOutage(until time.Time) {
	const enough = 3
	for _, set := range c.sets {
		witnesses := count(c.nodes, func(n *node) bool {
			return slices.ContainsFunc(set.pods[n.Name], func(p *pod) bool { return p.serving() && p.flaw() == sound }) && c.takes(n, set.manifest)
		})
		set.undecidable = set.undecidable || time.Until(until) > c.deadline/2 && (witnesses < enough || c.stormy)
	}
}

func (c *chance) somePod(set *daemonSet) *pod {
	if len(c.nodes) == 0 {
		return nil
	}
	if pods := set.pods[pick(c.world, c.nodes...).Name]; len(pods) > 0 {
		return pick(c.world, pods...)
	}
	return nil
}

// hinderController restarts it, or spoils its requests for a while.
func (c *chance) hinderController() {
	if c.oneIn(2) {
		c.restartController(pick(c.world, 0, 2*time.Second, 20*time.Second))
		c.disturbedAt = time.Now().Add(20 * time.Second)
		return
	}
	c.faults.requests = time.Now().Add(time.Duration(1+c.IntN(10)) * time.Second)
	c.note("world: requests fail for %s", time.Until(c.faults.requests))
	// Failed writes back off for up to 15 s.
	c.disturbedAt = c.faults.requests.Add(20 * time.Second)
}

func (c *chance) storm(size int) {
	w := c.world
	c.stormy = true
	w.gate.IfIneligible, w.gate.OnTimeout = pick(w, config.IneligibleHold, config.IneligibleSkip), pick(w, config.TimeoutKeep, config.TimeoutRemove)
	w.gate.Placement = pick(w, config.PlacementController, config.PlacementController, config.PlacementBuiltin)
	w.gate.SchedulingTimeout.Duration, w.gate.DryRun = pick(w, 20*time.Second, 5*time.Minute), w.oneIn(10)
	for range size {
		c.joinAnyNode()
	}
	for _, name := range pick(w, []string{"agent"}, []string{"agent"}, []string{"agent"}, []string{"csi"}, []string{"agent", "csi"}) {
		set := w.addSet(name)
		set.tolerates, set.critical = w.oneIn(2), w.oneIn(2)
		c.newImage(set, pick(w, sound, sound, sound, sound, sound, crashes))
		c.chooseSettings(set)
		c.chooseStaging(set)
		set.render()
		if name == "csi" && w.oneIn(2) {
			w.gate.CSIDrivers = []string{driver}
		}
	}
	w.note("user: gate: %s", patch.JSON(w.gate))
	w.startController()
	w.pass(pick(w, 0, time.Minute))
	for range 3 + w.IntN(10) {
		c.disturb(pick(w, w.sets...))
		w.pass(pick(w, 5*time.Millisecond, 100*time.Millisecond, time.Second, 3*time.Second, 10*time.Second, 40*time.Second, c.deadline, 2*c.deadline))
		w.checkPrompt()
	}
	c.calmDown()
}

func (c *chance) joinAnyNode() {
	w, m := c.world, c.someMachine()
	m.odd = w.oneIn(4)
	switch w.IntN(20) {
	case 0:
		m.bad = true
	case 1, 2:
		m.room = 600
	case 3:
		m.stop = c.deadline * 3 / 2
	case 4:
		m.stuck = true
	}
	var taints []corev1.Taint
	if !w.oneIn(4) {
		taints = append(taints, w.gate.Taint)
	}
	if w.oneIn(8) {
		taints = append(taints, dedicated)
	}
	c.joined++
	if w.oneIn(15) {
		w.join(fmt.Sprint("n", c.joined), m, taints...) // and never becomes Ready
	} else {
		c.joinNode(m, taints...)
	}
}

func (c *chance) disturb(set *daemonSet) {
	w := c.world
	if c.staged && w.oneIn(5) {
		c.disturbStaging(set)
		return
	}
	switch roll := w.IntN(30); {
	case roll < 8:
		c.changeTemplate(set)
	case roll < 10:
		c.chooseSettings(set)
		set.onDelete, set.rollout.Paused = w.oneIn(6), w.oneIn(8)
		set.rollout.OnFailure = pick(w, config.FailureRollback, config.FailureRollback, config.FailurePause)
		c.apply(set)
	case roll < 13:
		c.steer(set)
	case roll < 16:
		c.hinderController()
	case roll < 19:
		c.passingFault(set)
	case roll < 20:
		set.quota.hard = pick(w, 0, set.quota.used, set.quota.used+600)
		set.quota.wasSet = true
		w.note("world: the quota of %s is %d", set.name, set.quota.hard)
	case roll < 23:
		c.disturbPod(set)
	case roll < 26 || len(w.nodes) == 0:
		c.joinAnyNode()
	default:
		c.disturbNode(pick(w, w.nodes...))
	}
}

func (c *chance) changeTemplate(set *daemonSet) {
	w := c.world
	switch w.IntN(10) {
	case 0:
		set.tolerates = !set.tolerates
	case 1:
		set.pool = pick(w, "", "", "a", "typo")
	case 2:
		earlier := pick(w, set.settings...)
		set.release = earlier.release
	default:
		c.newImage(set, pick(w, sound, sound, sound, sound, sound, sound, crashes, crashes, late, picky, missing, noDriver, refused, rejected))
		set.tolerates, set.cpu = set.tolerates != w.oneIn(6), pick(w, 500, 500, 500, 500, 500, 700, 700, set.cpu, int64(2*allocatable))
	}
	c.apply(set)
}

func (c *chance) steer(set *daemonSet) {
	switch verb := pick(c.world, plan.Promote, plan.Abort, plan.Resume, plan.Retry, plan.Skip, "pause", "restart"); {
	case verb == "pause":
		c.note("user: %s: pauses or resumes", set.name)
		c.annotate(set, names.Paused, pick(c.world, "true", ""))
	case verb == "restart":
		c.restartPods(set)
	case verb != plan.Skip:
		c.command(set, verb, "")
	case len(c.nodes) > 0:
		c.command(set, verb, pick(c.world, c.nodes...).Name)
	}
}

func (c *chance) disturbPod(set *daemonSet) {
	p := c.somePod(set)
	if p == nil {
		return
	}
	set.meddledAt = time.Now()
	if n := c.node(p.node); p.started() && p.DeletionTimestamp == nil && !n.dead && c.oneIn(2) {
		c.note("world: the kubelet evicts %s", p.label)
		c.report(p, n, failed)
		return
	}
	c.note("world: somebody deletes %s", p.label)
	c.deletePod(p)
}

func (c *chance) disturbNode(n *node) {
	switch c.IntN(8) {
	case 0:
		if c.leave(n); c.oneIn(2) {
			// Timestamps cannot tell two machines apart within a second, but none is replaced that fast.
			c.after(builtinDelay+reaction, func() { c.setDead(c.join(n.Name, c.someMachine(), c.gate.Taint), false) })
		}
	case 1:
		c.note("world: %s is gated", n.Name)
		c.setTaint(n, c.gate.Taint, true)
	case 2, 3:
		c.note("world: %s dedicated: %t", n.Name, !n.has(dedicated.Key))
		c.setTaint(n, dedicated, !n.has(dedicated.Key))
	case 4:
		n.bad, n.sick = true, n.sick || c.oneIn(2)
		c.note("world: %s turns bad; sick: %t", n.Name, n.sick)
		c.nodeChanged(n)
	default:
		c.setDead(n, !n.dead)
	}
}

// calmDown ends the passing faults, and checks that a good release reaches every node that can
// take it. Then the nodes are repaired, and must catch up.
func (c *chance) calmDown() {
	w := c.world
	w.pass(max(time.Until(c.calmAt.Add(-c.deadline)), time.Until(w.disturbedAt), builtinDelay+2*reaction))
	w.note("calm: the faults stop, and a good release comes")
	w.gate.DryRun = false
	for _, set := range w.sets {
		set.onDelete, set.rollout.Paused, set.rollout.OnFailure, set.quota.hard = false, false, config.FailureRollback, 0
		set.pool, set.cpu = "", 500
		c.newImage(set, sound)
		w.annotate(set, names.Paused, "")
		c.apply(set)
	}
	c.converge("Skip", func(n *node) bool { return !n.bad && !n.stuck && n.room == allocatable })
	w.note("calm: every node is repaired")
	// If that happens during an experiment, the previous revision gets the credit.
	for _, set := range w.sets {
		set.undecidable = set.undecidable || slices.ContainsFunc(w.nodes, func(n *node) bool { return n.bad })
	}
	for _, n := range w.nodes {
		n.bad, n.sick, n.stuck, n.room = false, false, false, allocatable
		w.setDead(n, false)
		w.setTaint(n, dedicated, false)
		w.nodeChanged(n)
	}
	c.impatient = !w.oneIn(4)
	c.converge("Convergence", func(*node) bool { return true })
}

// patience is enough for every node to use up several deadlines, one node after another, and for the longest back-off.
func (c *chance) patience() time.Duration {
	patience := 7*time.Hour + time.Duration(len(c.nodes))*4*(c.deadline+time.Minute)
	// Windows are closed for most of each hour, and steps soak.
	if c.staged {
		return 4 * patience
	}
	return patience
}

// converge waits until the manifests' pods serve on some nodes. It does what the controller asks a person to do.
func (c *chance) converge(promise string, among func(*node) bool) {
	askedAt := map[*daemonSet]time.Time{}
	left := c.passUntil(c.patience(), func() string {
		lagging := c.lagging(among)
		for _, set := range c.sets {
			if lagging != "" && time.Since(askedAt[set]) > c.deadline && c.helpRollout(set) {
				askedAt[set] = time.Now()
			}
		}
		return lagging
	})
	if left != "" {
		c.breaks(promise, "still waiting for %s", left)
	}
}

// helpRollout reports whether the rollout needed a person. Only faulty nodes are a reason for that.
func (c *chance) helpRollout(set *daemonSet) bool {
	phase, message := c.phase(set)
	faulty := func(n *node) bool { return n.bad || n.stuck }
	blocking := find(c.nodes, func(n *node) bool {
		return faulty(n) && strings.Contains(message, " "+n.Name+" (") && !strings.Contains(message, " "+n.Name+" (SkippedByUser")
	})
	over := phase == plan.PhaseRolledBack || phase == plan.PhaseComplete
	switch {
	case c.helpSteps(set):
	case phase == plan.PhaseWaiting:
		c.command(set, plan.Promote, "")
	case phase == plan.PhaseStalled && blocking != nil:
		c.command(set, plan.Skip, blocking.Name)
	case set.skipped.Len() > 0 && !slices.ContainsFunc(c.nodes, faulty), over && c.impatient, set.undecidable && (over || c.rejected(set)):
		c.command(set, plan.Retry, "")
		set.unskipped, set.skipped, set.retriedAt = set.skipped, sets.New[string](), time.Now()
	default:
		return false
	}
	return true
}

func (w *world) rejected(set *daemonSet) bool {
	return w.stored(set) != nil && daemon.Condition(w.stored(set), daemon.RolloutFailed).Status == corev1.ConditionTrue
}

// lagging names a node that could have the manifest's pod and does not, or that is still gated.
func (w *world) lagging(among func(*node) bool) string {
	for _, n := range w.nodes {
		open := !n.dead && among(n)
		for _, set := range w.sets {
			if n.dead || !among(n) || !w.takes(n, set.manifest) {
				open = false
			} else if !w.serves(set, n, set.image) {
				_, message := w.phase(set)
				return fmt.Sprintf("%s on %s (%s)", set.name, n.Name, message)
			}
		}
		if open && n.has(w.gate.Taint.Key) {
			return "the gate of " + n.Name
		}
	}
	return ""
}

// serves reports whether the node has one pod, which is Ready and has the image.
func (w *world) serves(set *daemonSet, n *node, wanted string) bool {
	pods := set.pods[n.Name]
	return len(pods) == 1 && pods[0].serving() && !pods[0].held() && image(pods[0].Pod) == wanted
}

// checkQuiet checks Quiet, and then Harmless.
func (c *chance) checkQuiet() {
	w := c.world
	if c.restless || !w.oneIn(4) {
		return
	}
	// Steps can go on after every node has the release.
	for _, set := range w.sets {
		if left := w.passUntil(c.patience(), func() string { return c.stepsLeft(set) }); left != "" {
			w.breaks("Steps", "the steps do not end: %s", left)
		}
	}
	// The watch ends, which is stored.
	w.pass(w.sets[0].rollout.Watch.Duration + 2*c.deadline + 3*time.Minute)
	w.note("calm: nothing is left to do")
	if len(w.pullers) > 0 && !slices.ContainsFunc(w.nodes, func(n *node) bool { return n.stuck || n.dead }) {
		w.breaks("Quiet", "%s is left behind", w.pullers[0].label)
	}
	writes := w.api.writes
	if w.pass(10 * time.Minute); w.api.writes != writes {
		w.breaks("Quiet", "%d writes to a cluster that matches", w.api.writes-writes)
	}
	pods := w.api.pods.changes
	w.restartController(0)
	// A node that was reported is given its deadline again, which the status shows.
	inOrder := !slices.ContainsFunc(w.nodes, func(n *node) bool { return n.stuck || n.dead })
	if w.pass(2 * time.Minute); w.api.pods.changes != pods || inOrder && w.api.writes != writes {
		w.breaks("Harmless", "%d writes after a restart", w.api.writes-writes)
	}
}
