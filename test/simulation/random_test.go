package simulation

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

var (
	seeds     = flag.Uint64("seeds", 2000, "how many seeds to simulate")
	firstSeed = flag.Uint64("seed", 0, "the first seed")
)

func TestSeeds(t *testing.T) {
	shards := uint64(runtime.GOMAXPROCS(0))
	for shard := range shards {
		t.Run(fmt.Sprint("shard-", shard), func(t *testing.T) {
			t.Parallel()
			for seed := *firstSeed + shard; seed < *firstSeed+*seeds; seed += shards {
				if w := simulate(seed); w.broken != "" {
					t.Fatalf("seed %d: %s\nRun it alone with -seed=%d -seeds=1. Its trace:\n%s", seed, w.broken, seed, text(w.trace))
				}
			}
		})
	}
}

func TestASeedAlwaysGivesTheSameRun(t *testing.T) {
	for seed := range uint64(20) {
		if first, second := simulate(seed), simulate(seed); text(first.trace) != text(second.trace) {
			t.Errorf("seed %d gave two traces", seed)
		}
	}
}

func text(trace []line) string {
	var b strings.Builder
	for _, l := range trace {
		fmt.Fprintln(&b, l)
	}
	return b.String()
}

// storm is a world under chance.
type storm struct {
	*world
	*rand.Rand
	images int
}

func pick[T any](s *storm, choices ...T) T { return choices[s.IntN(len(choices))] }
func (s *storm) oneIn(n int) bool          { return s.IntN(n) == 0 }

func simulate(seed uint64) *world {
	s := &storm{Rand: rand.New(rand.NewPCG(seed, 1))}
	s.world = newWorld(s.oneIn(2))
	s.note("start", "built-in controller: %t", s.builtin)
	for range 2 + s.IntN(6) {
		s.joinNode()
	}
	for _, name := range []string{"agent", "csi"} {
		s.changeRollout(s.addSet(name, shape{image: "v0", flaw: pick(s, sound, sound, sound, sound, crashes), tolerates: s.oneIn(2), critical: s.oneIn(2)}))
	}
	s.pass(pick(s, 0, time.Minute), never)
	for step := 0; step < 1500 && s.broken == ""; step++ {
		s.step()
		s.review()
	}
	s.calmDown()
	return s.world
}

func (s *storm) luck() luck {
	if s.oneIn(8) {
		return pick(s, fail, fail, loseReply, loseReply, crashAfter)
	}
	return succeed
}

func (s *storm) step() {
	// Most of the weather is on the first DaemonSet, so that its rollouts overlap.
	set := pick(s, s.sets[0], s.sets[0], s.sets[1])
	switch roll := s.IntN(100); {
	case roll < 2:
		s.disturb(set)
	case roll < 7:
		s.advance(pick(s, 100*time.Millisecond, 400*time.Millisecond, time.Second, time.Second, 3*time.Second, 10*time.Second))
	case roll < 13:
		s.nodeLog.shown += s.IntN(s.nodeLog.behind() + 1)
	case roll < 25:
		s.podLog.shown += s.IntN(s.podLog.behind() + 1)
	case roll < 30:
		s.own(set, s.luck())
	case roll < 45:
		snapshot := s.snapshot(set)
		if snapshot.Whole = !s.oneIn(4); !snapshot.Whole {
			snapshot.Sites = slices.DeleteFunc(snapshot.Sites, func(plan.Site) bool { return s.oneIn(2) })
		}
		s.decide(set, snapshot, pick(s, 1, 100, 100), s.luck())
	case roll < 58 && len(s.controller.jobs) > 0:
		s.write(s.IntN(len(s.controller.jobs)), s.luck())
	case roll < 62 && len(s.nodeLog.cached().objects) > 0:
		s.tendGate(pick(s, s.nodeLog.cached().objects...), s.luck())
	case roll < 70:
		_ = s.landBuiltinCreate(set) || s.syncBuiltin(set)
	default:
		for _, i := range s.Perm(len(s.pods))[:len(s.pods)/2] {
			if s.tendPod(s.pods[i]) {
				break
			}
		}
	}
}

// Nodes have few names, so that new machines come under old ones.
func (s *storm) joinNode() { s.joinAs(fmt.Sprint("n", s.IntN(9))) }

func (s *storm) joinAs(name string) {
	// Timestamps cannot tell two machines apart within a second, but none is replaced that fast.
	young := func(p *pod) bool { return p.Node == name && p.CreationTimestamp.Time.Equal(s.stamp()) }
	if s.node(name) != nil || slices.ContainsFunc(s.pods, young) {
		return
	}
	var taints []corev1.Taint
	if !s.oneIn(4) {
		taints = append(taints, s.gate.Taint)
	}
	if s.oneIn(6) {
		taints = append(taints, dedicated)
	}
	n := s.join(name, pick(s, "a", "a", "b"), taints...)
	n.full = s.oneIn(8)
	s.note("world", "%s joins in pool %s, with %v; full: %t", name, n.Labels["pool"], taints, n.full)
}

func (s *storm) disturb(set *daemonSet) {
	switch roll := s.IntN(24); {
	case roll < 5:
		s.changeTemplate(set)
	case roll < 7:
		s.changeRollout(set)
	case roll < 9:
		s.changeGate()
	case roll < 10:
		set.request = plan.Request{Verb: pick(s, plan.Promote, plan.Abort, plan.Resume), Revision: set.record.Desired.ID}
		set.paused = s.oneIn(4)
		s.note("user", "%s: %s; paused: %t", set.name, set.request, set.paused)
	case roll < 11:
		s.note("fault", "the controller crashes")
		s.restart()
	case roll < 12:
		s.pass(pick(s, 5*time.Second, 40*time.Second), never)
	case roll < 15 || len(s.nodes) == 0:
		s.joinNode()
	case roll < 18 && len(s.pods) > 0:
		s.disturbPod(pick(s, s.pods...))
	default:
		s.disturbNode(pick(s, s.nodes...))
	}
}

func (s *storm) disturbPod(p *pod) {
	if p.Ready && s.oneIn(2) {
		s.note("world", "%s turns unready", p.UID)
		s.changePod(p, func(v *view.Pod) { v.Ready, v.Changed = false, s.stamp() })
		return
	}
	s.note("world", "somebody deletes %s", p.UID)
	s.deletePod(p)
}

func (s *storm) disturbNode(n *node) {
	switch s.IntN(6) {
	case 0:
		s.note("world", "%s leaves", n.Name)
		s.leave(n)
		if s.oneIn(2) {
			s.joinAs(n.Name)
		}
	case 1:
		s.note("world", "%s is gated", n.Name)
		s.setTaint(n, s.gate.Taint, true)
	case 2, 3:
		s.note("world", "%s dedicated: %t", n.Name, !n.has(dedicated.Key))
		s.setTaint(n, dedicated, !n.has(dedicated.Key))
	default:
		s.note("world", "%s dead: %t", n.Name, !n.Dead)
		s.setDead(n, !n.Dead)
	}
}

func (s *storm) changeTemplate(set *daemonSet) {
	next := set.shape
	switch s.IntN(8) {
	case 0:
		next.tolerates = !next.tolerates
	case 1:
		next.pool = pick(s, "", "", "a", "typo")
	case 2:
		next.image, next.flaw = "v0", sound
	default:
		s.images++
		next.image, next.flaw = fmt.Sprint("v", s.images), pick(s, sound, sound, sound, sound, crashes, crashes, refused, rejected)
		next.tolerates = next.tolerates != s.oneIn(4)
	}
	set.setTemplate(next)
	s.note("user", "%s: template %s", set.name, set.manifest.ID)
}

func (s *storm) changeRollout(set *daemonSet) {
	s.review()
	set.surge, set.budget, set.minReady = s.oneIn(2), intstr.Parse(pick(s, "1", "1", "2", "30%")), pick(s, 0, 0, 3*time.Second)
	r := &set.rollout
	r.CanaryNodes, r.MaxShrink = intstr.Parse(pick(s, "0", "1", "1", "2", "30%")), intstr.Parse(pick(s, "50%", "100%"))
	r.CanarySoak.Duration, r.ProgressDeadline.Duration = pick(s, 0, 0, 5*time.Second), pick(s, 45*time.Second, 10*time.Minute)
	r.OnFailure, r.SurgeFallback = pick(s, config.FailureRollback, config.FailurePause), pick(s, config.FallbackSkip, config.FallbackReplace)
	r.Paused = s.oneIn(10)
	s.note("user", "%s: surge %t, budget %s, minReady %s, %v", set.name, set.surge, set.budget.String(), set.minReady, string(patch.JSON(r)))
}

func (s *storm) changeGate() {
	g := &s.gate
	g.IfIneligible, g.OnTimeout = pick(s, config.IneligibleHold, config.IneligibleSkip), pick(s, config.TimeoutKeep, config.TimeoutRemove)
	g.Placement, g.DryRun = pick(s, config.PlacementController, config.PlacementController, config.PlacementBuiltin), s.oneIn(6)
	g.SchedulingTimeout.Duration, g.ReadinessTimeout.Duration = pick(s, 20*time.Second, 5*time.Minute), pick(s, 30*time.Second, 10*time.Minute)
	g.CSIDrivers = pick(s, nil, []string{driver})
	csi := s.sets[1]
	if was := csi.required; !was || s.oneIn(3) {
		csi.required, csi.requiredSince = !was, s.now
	}
	s.note("user", "gate: %s; csi required: %t", string(patch.JSON(g)), csi.required)
}

// calmDown stops the faults, and checks Skip, then convergence, then Quiet and Harmless.
func (s *storm) calmDown() {
	s.note("calm", "the faults stop, and a good release comes")
	s.pass(2*time.Second, never)
	s.gate.DryRun = false
	for _, set := range s.sets {
		set.paused, set.rollout.Paused, set.rollout.ProgressDeadline.Duration = false, false, 10*time.Minute
		set.setTemplate(shape{image: "final", tolerates: s.oneIn(2), critical: set.shape.critical})
	}
	s.converge("Skip")

	s.note("calm", "every node is mended")
	for _, n := range s.nodes {
		n.full = false
		s.setDead(n, false)
		s.setTaint(n, dedicated, false)
	}
	s.converge("Convergence")
	s.pass(time.Minute, never)

	s.note("calm", "nothing is left to do")
	writes := s.ourWrites
	s.pass(time.Hour, never)
	if s.ourWrites != writes {
		s.breaks("Quiet", "%d writes to a cluster that matches", s.ourWrites-writes)
	}
	s.restart()
	if s.pass(time.Hour, never); s.ourWrites != writes {
		s.breaks("Harmless", "%d writes after a restart", s.ourWrites-writes)
	}
}

func (s *storm) converge(promise string) {
	s.pass(9*time.Minute, func() bool {
		for _, set := range s.sets {
			if wk := s.controller.workers[set]; wk.report.Phase == plan.PhaseWaiting {
				s.note("user", "%s: promotes, as it is told: %s", set.name, wk.report.Message)
				set.request = plan.Request{Verb: plan.Promote, Revision: wk.record.Desired.ID}
				s.settle()
			}
		}
		return s.lagging() == ""
	})
	if lagging := s.lagging(); lagging != "" {
		s.breaks(promise, "still waiting for %s", lagging)
	}
}
