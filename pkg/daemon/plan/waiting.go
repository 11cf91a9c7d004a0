package plan

// This file says what a rollout is waiting for, and how far its canary or step is.

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// Wait is what a rollout is waiting for.
type Wait string

// The waits. A rollout that is paused, halted or complete waits for nothing.
const (
	WaitsForNothing Wait = ""
	// WaitsForPods is for pods that are being replaced or judged.
	WaitsForPods Wait = "Pods"
	// WaitsForNodes is for a step with no node that could get the candidate.
	WaitsForNodes    Wait = "Nodes"
	WaitsForSoak     Wait = "Soak"
	WaitsForChecks   Wait = "Checks"
	WaitsForApproval Wait = "Approval"
	WaitsForWindow   Wait = "Window"
)

// Waits lists everything that a rollout can wait for.
func Waits() []Wait {
	return []Wait{WaitsForPods, WaitsForNodes, WaitsForSoak, WaitsForChecks, WaitsForApproval, WaitsForWindow}
}

// StepReport says where the canary or the current step stands.
type StepReport struct {
	Name  StepName `json:"name"`
	About string   `json:"about,omitempty"`
	// Nodes have the candidate or are getting it. It is available on Updated of them, and the step needs Wanted.
	Nodes   []string `json:"nodes"`
	Updated int      `json:"updated"`
	Wanted  int      `json:"wanted"`
	// SoakEnds is set once the soak has begun.
	SoakEnds time.Time `json:"soakEnds,omitzero"`
}

func (p *planner) stepReport(f *fleet) *StepReport {
	t := f.trial
	if t == nil {
		return nil
	}
	s := &StepReport{Name: t.name, Nodes: []string{}, Updated: count(t.nodes, (*nodeState).isUpdated), Wanted: max(t.wanted, len(t.nodes)), SoakEnds: t.soakEnd}
	if f.step != nil {
		s.About = p.Record.Steps.Current.About
	}
	for _, n := range t.nodes {
		s.Nodes = append(s.Nodes, n.Name)
	}
	return s
}

func (p *planner) waitingFor(f *fleet) Wait {
	switch now := p.Record.stage(); {
	case now == stageHalted || p.Record.Paused || p.onDelete():
		return WaitsForNothing
	case now == stageCanary:
		return p.canaryWaitsFor(f)
	case now == stageSteps:
		return p.stepWaitsFor(f)
	case slices.ContainsFunc(f.nodes, func(n *nodeState) bool { return (n.isOutdated() || n.progress == dropping) && !p.inTime(n) }):
		return WaitsForWindow
	case now == stageRolling:
		return WaitsForPods
	default:
		return WaitsForNothing
	}
}

func (p *planner) canaryWaitsFor(f *fleet) Wait {
	switch c := f.canary; {
	case !c.soakEnd.IsZero():
		return p.soakedWaitsFor(f)
	case !p.inWindow && (len(c.nodes) < c.wanted || c.wanted == 0):
		return WaitsForWindow
	default:
		return WaitsForPods
	}
}

func (p *planner) stepWaitsFor(f *fleet) Wait {
	switch s, at := f.step, p.Record.Steps; {
	case s.Approve && at.AwaitsApproval():
		return WaitsForApproval
	case s.index < 0:
		return WaitsForPods
	case !at.PassedAt.IsZero(), s.givesWay && p.soakIsOver(&s.trial):
		return p.soakedWaitsFor(f)
	case s.empty:
		return WaitsForNodes
	case !s.soakEnd.IsZero() && !p.soakIsOver(&s.trial):
		return WaitsForSoak
	case s.lacksNodes() && !p.inWindow:
		return WaitsForWindow
	case s.soakEnd.IsZero() || !p.reached(s):
		return WaitsForPods
	default:
		return p.soakedWaitsFor(f)
	}
}

func (p *planner) soakedWaitsFor(f *fleet) Wait {
	switch {
	case !p.soakIsOver(f.trial):
		return WaitsForSoak
	case !p.checksPass(f):
		return WaitsForChecks
	default:
		return WaitsForPods
	}
}

// waitRemark is for the report's message. It has times and no time left, so that it does not change with every second.
func (p *planner) waitRemark(f *fleet, r *Report) string {
	var parts []string
	switch s := r.Step; {
	case f.step == nil:
	case s.Wanted == 0:
		parts = append(parts, fmt.Sprintf("at step %s (%s)", s.Name, s.About))
	default:
		parts = append(parts, fmt.Sprintf("step %s (%s) has it on %d of %d", s.Name, s.About, s.Updated, s.Wanted))
	}
	switch r.WaitingFor {
	case WaitsForNodes:
		parts = append(parts, emptyStepMessage(f.step))
	case WaitsForSoak:
		parts = append(parts, "soaking until "+timeText(r.Step.SoakEnds))
	case WaitsForChecks:
		parts = append(parts, "each check must pass once more")
	case WaitsForApproval:
		if !p.Record.Steps.EmptySince.IsZero() {
			parts = append(parts, "it lost its nodes before it had passed")
		}
		parts = append(parts, fmt.Sprintf("waiting for `rollout approve %s --revision %s --step %s`", p.Stored.Name, r.Revision, r.Step.Name))
	case WaitsForWindow:
		parts = append(parts, "waiting for the window that opens at "+timeText(r.WindowOpens))
	case WaitsForPods, WaitsForNothing:
	}
	if f.step != nil && f.mostlyBroken && f.candidateMends {
		parts = append(parts, "most pods are failing, and `rollout promote` would bring this fix to them without the steps")
	}
	if f.trial != nil {
		for _, check := range r.Checks {
			parts = append(parts, check.String())
		}
	}
	if p.TemplateWaits && p.rollsBack(f) {
		parts = append(parts, "the ConfigMap's new template waits for this rollback")
	}
	if parts == nil {
		return ""
	}
	return "; " + strings.Join(parts, "; ")
}

func emptyStepMessage(s *step) string {
	const advice = "; change the step, or skip all steps with `rollout promote`"
	switch {
	case s.givesWay && !s.soakEnd.IsZero():
		return "it has no usable node left, and waits for one until " + timeText(s.soakEnd)
	case len(s.selected) == 0 && s.By == "":
		return "no node matches the step" + advice
	default:
		return "no node that the step selects can take it" + advice
	}
}

func timeText(t time.Time) string { return t.UTC().Format(time.RFC3339) }
