package plan

import (
	"cmp"
	"slices"
	"strings"
)

// Request is what a rollout subcommand asks of one revision.
type Request struct {
	Verb     Verb
	Revision RevisionID
	Node     string     // for Skip
	Step     StepName   // for Approve
	To       RevisionID // for Undo
	// ID makes sure that a request is acted on once. Without one, a request must be harmless to repeat.
	ID string
}

// ParseRequest reads what [Request.String] wrote.
func ParseRequest(text string) Request {
	parts := append(strings.SplitN(text, ":", 4), "", "", "")
	r := Request{Verb: Verb(parts[0]), Revision: RevisionID(parts[1]), ID: parts[3]}
	switch argument := parts[2]; r.Verb {
	case Approve:
		r.Step = StepName(argument)
	case Undo:
		r.To = RevisionID(argument)
	default:
		r.Node = argument
	}
	return r
}

func (r Request) String() string {
	parts := []string{string(r.Verb), string(r.Revision)}
	if argument := cmp.Or(r.Node, string(r.Step), string(r.To)); argument != "" || r.ID != "" {
		parts = append(parts, argument, r.ID)
	}
	return strings.Join(parts, ":")
}

// Verb is the kind of a request.
type Verb string

// The verbs.
const (
	Promote Verb = "promote"
	Abort   Verb = "abort"
	Resume  Verb = "resume"
	Retry   Verb = "retry"
	Skip    Verb = "skip"
	Approve Verb = "approve"
	Undo    Verb = "undo"
)

// answerRequest returns the record after a person's request, or nil if that asks for nothing.
func (p *planner) answerRequest(f *fleet) *Record {
	r, request := p.Record, p.Stored.Request
	if request.ID != "" && request.ID == r.Answered {
		return nil
	}
	// A request names its revision, so that it cannot hit a later one.
	ofTarget := request.Revision == p.target.ID
	ofRejected := request.Revision == r.Desired.ID && r.Rejected()
	node := slices.IndexFunc(f.nodes, func(n *nodeState) bool { return n.Name == request.Node })
	switch {
	case request.Verb == Promote && ofTarget && p.candidate != nil:
		r = p.promote(r.pardon(), "by rollout promote")
	case request.Verb == Promote && ofRejected && p.candidate == nil:
		r = p.promote(r, "by rollout promote")
	case request.Verb == Abort && ofTarget && r.Fallback() != nil:
		r = r.rollBack("aborted by rollout abort", p.Now)
	case (request.Verb == Resume || request.Verb == Promote) && ofTarget && r.Halted():
		r = r.pardon().resume()
		r.Clock = p.Now
	case request.Verb == Retry && (ofTarget || ofRejected) && request.ID != "":
		r = r.retry(request.Revision, p.Now)
	case request.Verb == Skip && ofTarget && node >= 0 && request.ID != "":
		r = p.skip(r, f.nodes[node])
	case request.Verb == Approve && ofTarget && request.Step == r.Steps.Current.Name && r.Steps.AwaitsApproval():
		r.Steps.ApprovedAt = p.Now
	case request.Verb == Undo && ofTarget && p.known[request.To] != nil && r.MayUndoTo(request.To):
		r = r.undo(p.known[request.To], p.Now)
	default:
		return nil
	}
	r.Answered = request.ID
	return &r
}

// skip also takes the node's experiment off the count of those with no answer, so that a rollout which they stopped goes on.
func (p *planner) skip(r Record, n *nodeState) Record {
	gaveNoAnswer := slices.ContainsFunc(p.findings[n.Node.UID], func(f Finding) bool {
		return (f.Kind == BadNode || f.Kind == Inconclusive) && !f.Experiment.Before(r.Since)
	})
	if gaveNoAnswer && p.found(n, Skipped) == nil && r.NoAnswers.Count > 0 {
		r.NoAnswers.Count--
	}
	return r.withFinding(p.finding(n, Skipped, "skipped by rollout skip"))
}
