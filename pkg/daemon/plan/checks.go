package plan

// The planner says which checks to ask, and is given their answers. Somebody else asks them.

import (
	"fmt"
	"slices"
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// Result is what a check says.
type Result string

// The results. A check that has not been asked has given no answer either.
const (
	Pass     Result = "Pass"
	Fail     Result = "Fail"
	NoAnswer Result = "NoAnswer"
)

// Question is a check to ask now.
type Question struct {
	Check    config.Check
	Revision RevisionID
	Step     StepName
	// Nodes have a pod of the revision that has been available, and Pods are the names of those.
	Nodes, Pods []string
}

// Answer is the latest one of a check.
type Answer struct {
	// Check and Revision are those of the question.
	Check    config.Check
	Revision RevisionID
	Asked    time.Time
	Result   Result
	Message  string
}

// CheckState is the last answer of a check, as it is stored and shown. It changes only when the answer does.
type CheckState struct {
	Name    string    `json:"name"`
	Result  Result    `json:"result"`
	Message string    `json:"message,omitempty"`
	Since   time.Time `json:"since"`
}

func (c CheckState) String() string {
	switch c.Result {
	case Pass:
		return fmt.Sprintf("check %s passes", c.Name)
	case Fail:
		return fmt.Sprintf("check %s fails: %s", c.Name, c.Message)
	default:
		return fmt.Sprintf("check %s gives no answer: %s", c.Name, c.Message)
	}
}

// answerOf returns the check's answer about this attempt, or nil. One from before a pause, a halt or an outage is void.
func (p *planner) answerOf(check config.Check) *Answer {
	for i, answer := range p.Answers {
		if answer.Check == check && answer.Revision == p.target.ID && !answer.Asked.Before(p.Record.Clock) {
			return &p.Answers[i]
		}
	}
	return nil
}

// questions returns the checks that are due: each at its interval, and once more when the soak ends.
func (p *planner) questions(f *fleet) []Question {
	if f.trial == nil || len(p.staging.Checks) == 0 || p.Record.Paused || p.Record.Halted() {
		return nil
	}
	var nodes, pods []string
	for _, n := range filter(f.nodes, p.isChecked) {
		nodes, pods = append(nodes, n.Name), append(pods, n.pod.Name)
	}
	var due []Question
	for _, check := range p.staging.Checks {
		last := p.answerOf(check)
		isDue := last == nil || p.timers.passed(last.Asked.Add(check.Interval.Duration)) || p.soakIsOver(f.trial) && last.Asked.Before(f.trial.soakEnd)
		if isDue && len(nodes) > 0 {
			due = append(due, Question{Check: check, Revision: p.target.ID, Step: f.trial.name, Nodes: nodes, Pods: pods})
		}
	}
	return due
}

// isChecked reports whether the checks are about the node.
func (p *planner) isChecked(n *nodeState) bool {
	return !n.Node.Dead && p.runs(n.pod, p.target) && !n.memo.pod.firstAvailable.IsZero()
}

// checksPass reports whether every check has passed since the soak ended. An empty step may leave no node to ask about.
func (p *planner) checksPass(f *fleet) bool {
	if f.step != nil && f.step.empty && !slices.ContainsFunc(f.nodes, p.isChecked) {
		return true
	}
	return !slices.ContainsFunc(p.staging.Checks, func(check config.Check) bool {
		last := p.answerOf(check)
		return last == nil || last.Result != Pass || last.Asked.Before(f.trial.soakEnd)
	})
}

// checkFailure says how a check has failed the candidate, if one has. In an outage, old pods would fail it too.
func (p *planner) checkFailure(f *fleet) string {
	if f.trial == nil || p.Record.Outage {
		return ""
	}
	where := "in step " + string(f.trial.name)
	if f.canary != nil {
		where = "on its canary"
	}
	for _, check := range p.staging.Checks {
		if last := p.answerOf(check); last != nil && last.Result == Fail {
			return fmt.Sprintf("revision %s failed the check %s %s: %s", p.target.ID, check.Name, where, view.Line(last.Message))
		}
	}
	return ""
}

// recordAnswers returns the record with the answers that have changed, or nil if none has.
func (p *planner) recordAnswers() *Record {
	r := p.Record
	if p.candidate == nil {
		return nil
	}
	r.Checks = nil
	for _, check := range p.staging.Checks {
		var state CheckState
		if i := slices.IndexFunc(p.Record.Checks, func(c CheckState) bool { return c.Name == check.Name }); i >= 0 {
			state = p.Record.Checks[i]
		}
		if last := p.answerOf(check); last != nil {
			if last.Result != state.Result {
				state = CheckState{Name: check.Name, Result: last.Result, Since: last.Asked}
			}
			state.Message = view.Line(last.Message)
		}
		if state.Name != "" {
			r.Checks = append(r.Checks, state)
		}
	}
	if slices.Equal(r.Checks, p.Record.Checks) {
		return nil
	}
	return &r
}
