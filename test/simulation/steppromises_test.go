package simulation

// No node is updated ahead of its step, or outside a window. These checks take the
// current step from the controller's events, and hold each of those to the truth too.

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// stepEvidence is what has happened to the steps of one release.
type stepEvidence struct {
	name                 string // of the step that was started last; empty during the canary
	startedAt, reachedAt time.Time
	passed, retried      bool
	// approved are the steps that the user has approved, and finished those that have passed.
	approved, finished []string
	// passAskedAt is when the monitor was last asked a question that it passed.
	passAskedAt time.Time
	// edited is set once the steps have been changed during this release, which gives them other names.
	edited bool
}

// current is the step's settings, and the value of its label.
func (s *daemonSet) current() (step config.Step, value string) {
	number, value, _ := strings.Cut(s.steps.name, "/")
	i, _ := strconv.Atoi(number)
	return s.rollout.Staged().Steps[i-1], strings.TrimPrefix(value, "_none")
}

func (s *daemonSet) inStep(n *node) bool {
	step, value := s.current()
	return step.Selector.Matches(n.Labels) && n.Labels[step.By] == value && !n.CreationTimestamp.After(s.steps.startedAt)
}

// checkTurn is for a pod of ours that is about to bring a node an image.
func (w *world) checkTurn(set *daemonSet, object *corev1.Pod, label string) {
	n, wanted := w.node(nodeOf(object)), image(object)
	// A node that has had the image is being finished or judged. Under a full quota the pod comes after its turn.
	if n == nil || set.brought.Has(n.Name+" "+wanted) || set.quota.wasSet {
		return
	}
	first := slices.IndexFunc(set.settings, func(s settings) bool { return s.image == wanted })
	isNewest := !set.restarted && !slices.ContainsFunc(set.settings[first:], func(s settings) bool { return s.release != set.release })
	lag := time.Now().Add(-reaction)
	switch {
	case !isNewest || set.commands.Has(plan.Undo) || w.lasts(w.disturbedAt.Add(reaction)) && w.jittery:
	case !w.might(set, func(s settings) bool { return s.inWindow(time.Now()) || s.inWindow(lag) }):
		w.breaks("Windows", "%s is created while the windows are closed", label)
	case set.steps.edited || set.wasStored.Has(wanted) || w.lasts(set.attemptAt.Add(reaction)) && w.jittery:
	case set.steps.name == "":
		w.checkCanaryTurn(set, n, wanted, label)
	case !set.inStep(n) && !w.lasts(set.steps.startedAt.Add(reaction)) || !set.inStep(n) && !w.jittery:
		w.breaks("Steps", "%s is created during step %s, which does not cover its node", label, set.steps.name)
	default:
		step, _ := set.current()
		w.checkCount(set, wanted, label, step.Nodes, set.inStep, 0)
		w.checkSpread(set, n, wanted, label)
	}
}

// checkSpread is for a node with no working pod. In an outage it gets no place in a step that failing pods of the image have filled.
func (w *world) checkSpread(set *daemonSet, n *node, wanted, label string) {
	step, _ := set.current()
	allowed, _ := intstr.GetScaledValueFromIntOrPercent(&step.Nodes, count(w.nodes, set.inStep), true)
	have := count(w.nodes, func(other *node) bool { return set.inStep(other) && w.surelyHas(set, other, wanted) != nil })
	longFailing := !w.lasts(set.attemptAt.Add(time.Minute)) && !slices.ContainsFunc(set.pods[n.Name], (*pod).serving)
	if longFailing && have > allowed && w.lasts(w.faults.outage) && !w.lasts(w.nodeLeftAt.Add(reaction)) {
		w.breaks("Steps", "%s is created in step %q, which allows %d nodes and has reached %d", label, set.steps.name, allowed, have)
	}
}

// inWindow is the simulation's own account of windows that are the same every day, in UTC.
func (s settings) inWindow(t time.Time) bool {
	clock := t.Sub(t.Truncate(24 * time.Hour))
	windows := s.rollout.Staged().Windows
	return len(windows) == 0 || slices.ContainsFunc(windows, func(w config.Window) bool {
		return (w.From <= clock) == (clock < w.To) == (w.From < w.To) && (w.From <= clock || clock < w.To)
	})
}

func (w *world) checkCanaryTurn(set *daemonSet, n *node, wanted, label string) {
	staging := set.rollout.Staged()
	if !staging.CanarySelector.Matches(n.Labels) {
		w.breaks("Steps", "%s is a canary, and its node does not match the canarySelector", label)
	}
	for _, s := range w.possibleSettings(set) {
		if s.rollout.CanaryNodes != set.rollout.CanaryNodes {
			return
		}
	}
	// A node may be one more if it is the first of its architecture.
	sameArch := func(other *node) bool { return other.arm == n.arm && w.surelyServes(set, other, wanted) }
	spare := 0
	if len(staging.CanaryPer) > 0 && !slices.ContainsFunc(w.nodes, sameArch) {
		spare = len(w.nodes)
	}
	w.checkCount(set, wanted, label, set.rollout.CanaryNodes, func(*node) bool { return true }, spare)
}

// checkCount is for one more node among some, of which only so many may have the image.
func (w *world) checkCount(set *daemonSet, wanted, label string, amount intstr.IntOrString, among func(*node) bool, spare int) {
	allowed, _ := intstr.GetScaledValueFromIntOrPercent(&amount, count(w.nodes, among), true)
	have := count(w.nodes, func(n *node) bool { return among(n) && w.surelyServes(set, n, wanted) })
	if have >= allowed+spare && !w.lasts(w.nodeLeftAt.Add(reaction)) {
		w.breaks("Steps", "%s is created in step %q, which allows %d nodes and has %d", label, set.steps.name, allowed, have)
	}
}

// surelyHas returns the node's pod of the image, if the controller cannot but know it as one that this release brought.
func (w *world) surelyHas(set *daemonSet, n *node, wanted string) *pod {
	justChanged := w.jittery && w.lasts(n.changedAt.Add(reaction))
	stopping := slices.ContainsFunc(set.pods[n.Name], func(p *pod) bool { return p.DeletionTimestamp != nil })
	if n.dead || !w.takes(n, set.manifest) || justChanged || set.skipped.Has(n.Name) || stopping {
		return nil
	}
	return find(set.pods[n.Name], func(p *pod) bool {
		return p.showsOrigin() && image(p.Pod) == wanted && p.born.After(set.settings[len(set.settings)-1].from)
	})
}

// surelyServes reports whether the controller cannot but count the node as one where the image works.
func (w *world) surelyServes(set *daemonSet, n *node, wanted string) bool {
	p := w.surelyHas(set, n, wanted)
	if p == nil || !p.serving() || p.flaw() == noDriver {
		return false
	}
	// A node whose pods were both failing leaves its place, until the controller has seen it recover.
	mended := strings.Contains(p.Annotations[names.Origin], string(view.WasFailing))
	return !mended || !w.jittery || !w.lasts(p.shownSince.Add(reaction))
}

var stepInEvent = regexp.MustCompile(`step ([^\s:,]+)`)

// checkStepEvent holds the end of a step to its soak, its checks and its approval.
func (w *world) checkStepEvent(set *daemonSet, e told) {
	s := &set.steps
	switch {
	case e.reason == string(plan.Started) && strings.Contains(e.message, "by rollout retry") && s.name != "":
		s.reachedAt, s.retried = time.Time{}, true
	case e.reason == string(plan.Started) || e.reason == string(plan.RolledBack):
		*s = stepEvidence{edited: s.edited && w.lasts(set.settings[len(set.settings)-1].from.Add(reaction))}
	case s.edited:
	case e.reason == "StepStarted":
		name := stepInEvent.FindStringSubmatch(e.message)[1]
		if slices.Contains(s.finished, name) {
			w.breaks("Steps", "step %s starts again after it has finished", name)
		}
		if name != s.name {
			w.checkStepIsOver(set)
		}
		s.name, s.startedAt, s.reachedAt, s.passed, s.retried = name, time.Now(), time.Time{}, false, false
	case e.reason == "StepReached":
		s.reachedAt = time.Now()
	case e.reason == "ApprovalNeeded" && strings.Contains(e.message, "no usable node left"):
		s.passed = true
	case e.reason == "StepPassed" || e.reason == "ApprovalNeeded":
		w.checkStepPasses(set)
	case e.reason == string(plan.Promoted):
		if strings.Contains(e.message, "last step passed") && !s.reachedAt.IsZero() && !s.passed && w.stepHasPods(set) {
			w.checkStepPasses(set)
		}
		if strings.Contains(e.message, "last step") {
			w.checkStepIsOver(set)
		}
		*s = stepEvidence{}
	}
}

func (w *world) checkStepPasses(set *daemonSet) {
	s := &set.steps
	step, _ := set.current()
	switch end := s.reachedAt.Add(step.Soak.Duration); {
	case s.reachedAt.IsZero() || w.lasts(end):
		w.breaks("Steps", "step %s has passed before the end of its soak", s.name)
	case len(set.rollout.Staged().Checks) > 0 && s.passAskedAt.Before(end):
		w.breaks("Steps", "step %s has passed, and no check has since its soak ended", s.name)
	}
	s.passed = true
	if !step.Approve {
		s.finished = append(s.finished, s.name)
	}
}

func (w *world) stepHasPods(set *daemonSet) bool {
	return slices.ContainsFunc(w.nodes, func(n *node) bool { return set.inStep(n) && w.surelyServes(set, n, set.image) })
}

// checkStepIsOver is for the step that another follows. One with no node left need not pass, but takes its time.
func (w *world) checkStepIsOver(set *daemonSet) {
	s := &set.steps
	if s.name == "" || s.retried {
		return
	}
	switch step, _ := set.current(); {
	case !s.passed && w.stepHasPods(set):
		w.breaks("Steps", "the release goes on, and step %s has not passed", s.name)
	case w.lasts(s.startedAt.Add(step.Soak.Duration)):
		w.breaks("Steps", "the release goes on, and step %s has not lasted for its soak", s.name)
	case step.Approve && !slices.Contains(s.approved, s.name):
		w.breaks("Steps", "the release goes on, and step %s is not approved", s.name)
	}
}
