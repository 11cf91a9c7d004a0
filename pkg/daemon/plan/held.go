package plan

import (
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// roomGrace is how long a surge pod may be unschedulable before its node is set aside.
const roomGrace = 5 * time.Second

// tendHeld takes a held pod one step further. The budget for it was spent when
// it was created.
func (p *planner) tendHeld(s *spot) {
	held, old := s.held, s.pod
	if held == nil {
		return
	}
	fit := p.targetOpen.Check(&s.Node.Node)
	current := p.runs(held, p.target)
	giveUp := func(why string) { p.start(s, Upkeep, why, remove(held)) }
	switch {
	case p.Stored.Holder != "" && held.Controller.UID != p.Stored.Holder:
		giveUp("its holder is gone")
	case !current && (old != nil || !held.Ready):
		giveUp("its release is over")
	case current && (!fit.Stay || !held.Bound && !fit.Start):
		giveUp(fit.String())
	case old == nil:
		p.start(s, Upkeep, "the old pod is deleted", Step{Op: HandOver, Pod: held})
	// A waiting pod is still held only if its job was cut short. Whether the
	// budget allows stopping a Ready pod must then be asked again.
	case old.Ready && (held.Waits || p.runs(old, p.target)):
		giveUp("the node has a better pod")
	case held.Waits:
		p.start(s, Upkeep, "the new pod waits for the old one to go", removeFailing(old), Step{Op: HandOver, Pod: held})
	// Delete first: the built-in controller would delete the younger of two running
	// pods, and creates none while the old one is still stopping.
	case p.available(s, held):
		p.start(s, Upkeep, "the new pod is available", remove(old), Step{Op: HandOver, Pod: held})
	// Left in place, the pod might start at a moment when the budget is spent.
	case held.Trouble == view.Unschedulable && p.reached(held.CreationTimestamp.Add(roomGrace)):
		p.setBack(s, held, NoRoom)
	}
}

// setBack removes a held pod that came to nothing, and sets its node aside for a while.
func (p *planner) setBack(s *spot, held *view.Pod, setback Setback) {
	if p.runs(held, p.target) {
		s.memo.Node, s.memo.Replace.Revision = s.Node.UID, p.target.ID
		s.memo.Replace.fail(setback, held.Message, p.Now)
	}
	p.start(s, Upkeep, held.Message, remove(held))
}
