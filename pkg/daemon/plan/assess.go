package plan

import (
	"cmp"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// brokenAfter is how long a node must have had no Ready pod before its pod is
// free to replace. Upstream frees a pod at once, and so loses a fleet to a blip.
const brokenAfter = 30 * time.Second

// standing is where a node stands with regard to the target revision.
type standing int

const (
	outside   standing = iota // the target is not meant for it
	updated                   // its new pod is available
	outdated                  // it waits for its turn
	replacing                 // its new pod is not available yet
	starting                  // the same, but the rollout took nothing from it
	joining                   // it is younger than the rollout, and has no available pod
	skipped                   // the new pod cannot run there for now
	dropping                  // it has an old pod and gets no new one
	standings
)

type assessment struct {
	standing standing
	// counted nodes use the budget. Any node that we may have harmed is one.
	counted bool
	// surging nodes are counted and have lost nothing.
	surging bool
	// tried nodes have, or are getting, a pod of the target.
	tried bool
	// excused nodes were failing well before the rollout began.
	excused bool
	joined  bool
	fit     scheduling.Fit // of the target, were the node alive
	note    Note
}

// fleet is every node, assessed.
type fleet struct {
	spots []*spot
	by    [standings][]*spot
	// desired is the number of nodes that the target is meant for.
	desired int
	counted int
	newest  time.Time // the creation of the youngest node
}

func (p *planner) assess(spots []*spot) *fleet {
	f := &fleet{}
	for _, s := range spots {
		if s.Node == nil {
			continue
		}
		p.stand(s)
		f.spots, f.by[s.standing] = append(f.spots, s), append(f.by[s.standing], s)
		f.newest = view.Latest(f.newest, s.Node.CreationTimestamp.Time)
		if s.fit.Start {
			f.desired++
		}
		if s.counted {
			f.counted++
		}
	}
	return f
}

func (p *planner) stand(s *spot) {
	s.fit = p.targetMeant.Check(&s.Node.Node)
	s.joined = s.Node.CreationTimestamp.After(p.Record.Horizon)
	s.excused = !s.memo.Down.IsZero() && s.memo.Down.Before(p.Record.Began.Add(-brokenAfter))
	current := p.runs(s.pod, p.target)
	stays := current && s.pod.Bound && s.fit.Stay
	begun := s.Busy == Surge || s.Busy == Replace || s.Busy == Mend
	s.tried = current || begun || p.runs(s.held, p.target)
	s.note = Note{Node: s.Name}

	switch {
	case begun || s.held != nil && !s.Node.Dead:
		s.standing, s.counted = replacing, s.Busy != Mend || !s.excused
		beside := s.Busy == Surge || !begun && !s.held.Waits
		s.surging = beside && s.pod != nil && (!p.refilled(s) || p.available(s, s.pod))
	case s.held == nil && !s.fit.Start && !stays:
		p.standUnfit(s)
	case s.Node.Dead:
		p.standDead(s)
	case s.pod == nil || current:
		p.standNew(s)
	default:
		p.standOld(s)
	}
}

func (s *spot) skip(reason Reason, message string) {
	s.standing, s.note.Reason, s.note.Message = skipped, reason, message
}

// standUnfit is for a node that takes no new pod.
func (p *planner) standUnfit(s *spot) {
	s.tried = false
	if s.pod == nil || !s.fit.Stay || p.runs(s.pod, p.target) {
		return
	}
	own := corev1.PodSpec{Tolerations: s.pod.Tolerations}
	if revision := p.revisionOf(s.pod); revision != nil {
		own = revision.Template.Spec
	}
	// If the pod's own template would not start there either, it was the node
	// that changed, and its workloads may still need the pod.
	if scheduling.For(&own).Tolerating(p.passing()...).Check(&s.Node.Node).Start {
		s.standing = dropping
	} else {
		s.skip(ReasonTainted, s.fit.String())
	}
}

// standDead keeps the slot of a node that died after we may have touched it,
// since the release may be what killed it.
func (p *planner) standDead(s *spot) {
	diedSince := !view.EndOfSecond(s.Node.Changed).Before(p.Record.Since)
	if diedSince && !s.joined && p.touched(s) {
		s.standing, s.counted = replacing, true
		return
	}
	if s.tried = false; s.joined && s.pod == nil {
		s.standing = joining
	} else {
		s.skip(ReasonNodeNotReady, "the node is not Ready")
	}
}

// touched reports whether this attempt may have changed the node, or an earlier one left its canary there.
func (p *planner) touched(s *spot) bool {
	if s.pod == nil || s.tried || s.held != nil || p.refilled(s) {
		return true
	}
	created := view.EndOfSecond(s.pod.CreationTimestamp.Time)
	return created.After(p.Record.Since) || created.After(p.Record.Began) &&
		!p.runs(s.pod, p.Record.Proven) && !p.runs(s.pod, cmp.Or(p.Record.Previous, p.Record.Proven))
}

// refilled reports whether the node's old pod may be there because this attempt
// took another away, as after a canary that came to nothing.
func (p *planner) refilled(s *spot) bool {
	return s.pod.Waits || s.pod.CreationTimestamp.After(p.Record.Since) || s.memo.Replace.Count > 0 && !p.surges()
}

// standNew is for a live node with a pod of the target, or with none.
func (p *planner) standNew(s *spot) {
	deadline := p.Rollout.ProgressDeadline.Duration
	switch {
	case p.available(s, s.pod):
		s.standing = updated
	case s.evicts:
		s.skip(ReasonGateEvicts, gateEvicts)
	// It gets no pod until the candidate is promoted, and must not keep the canary from starting.
	case s.pod == nil && !p.provenMeant.Check(&s.Node.Node).Start:
	case s.joined:
		s.standing = joining
	case s.excused:
		mended := s.memo.Replace.First
		if !mended.IsZero() && (s.pod == nil || s.pod.Trouble == view.NoTrouble) && !p.reached(mended.Add(deadline)) {
			s.standing = starting
		} else {
			s.skip(ReasonAlreadyFailing, "its pod was failing before the rollout began: "+p.diagnose(s).Message)
		}
	// A surge takes nothing from a node that the previous revision was not meant for.
	case p.surges() && p.Rollout.SurgeFallback != config.FallbackReplace && p.candidate == nil &&
		!p.previousMeant.Check(&s.Node.Node).Start && !p.reached(p.Record.Clock.Add(deadline)):
		s.standing = starting
	default:
		s.standing, s.counted = replacing, true
	}
}

const gateEvicts = "the gate has the effect NoExecute there, which needs gate.placement: builtin"

// standOld is for a live node with a pod of another revision.
func (p *planner) standOld(s *spot) {
	down := !s.pod.Ready || p.refilled(s) && !p.available(s, s.pod)
	s.standing, s.counted = outdated, down && !s.joined && !s.excused
	tries := s.memo.Replace
	switch fit := p.targetOpen.Check(&s.Node.Node); {
	case s.evicts:
		s.skip(ReasonGateEvicts, gateEvicts)
	case !fit.Start:
		s.skip(ReasonTainted, fit.String())
	case tries.Setback == Rejected, tries.Setback == NoRoom && !p.fallsBack(s):
		s.skip(Reason(tries.Setback), tries.Message)
	}
}

// diagnose says what a node's new pod is waiting for, in the words of whoever holds it up.
func (p *planner) diagnose(s *spot) Note {
	note := func(reason Reason, message string) Note { return Note{Node: s.Name, Reason: reason, Message: message} }
	pod := cmp.Or(s.held, s.pod)
	if pod == nil && len(s.ended) > 0 {
		pod = s.ended[0]
	}
	switch {
	case s.Node.Dead:
		return note(ReasonNodeDied, "the node stopped being Ready after its pod was replaced")
	case !s.tried && s.memo.Replace.Setback != NoSetback:
		return note(Reason(s.memo.Replace.Setback), s.memo.Replace.Message)
	case pod == nil && s.memo.Fill.Setback != NoSetback:
		return note(Reason(Refused), s.memo.Fill.Message)
	case len(s.leaving) > 0 && (pod == nil || pod.Waits):
		return note(ReasonOldPodStopping, "the old pod is still stopping")
	case pod == nil:
		return note(ReasonPodMissing, "no pod has been created")
	case pod.Trouble == view.Ended:
		return note(Reason(Rejected), pod.Message)
	case pod.Trouble != view.NoTrouble:
		return note(Reason(pod.Trouble), pod.Message)
	case pod.Ready:
		return note(ReasonPodStarting, "the pod has not been Ready for long enough")
	default:
		return note(ReasonPodStarting, cmp.Or(pod.Message, "the pod is not Ready"))
	}
}
