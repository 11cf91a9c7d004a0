// Package untaint keeps the gate: it removes a node's not-ready taint once every
// required pod there is Ready, and can put it back. [Decide] is pure, and shared by
// the controller and the subcommands. Each kind of check has a file, check_KIND.go.
package untaint

import (
	"fmt"
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// Phase is the one word for where a gated node stands.
type Phase string

// The phases.
const (
	Blocked         Phase = "Blocked" // waiting will not help
	WaitingForPods  Phase = "WaitingForPods"
	CreationFailing Phase = "CreationFailing"
	Starting        Phase = "Starting"
	CrashLooping    Phase = "CrashLooping"
	TimedOut        Phase = "TimedOut"
	Opening         Phase = "Opening"
)

// Cause is why a gate opens.
type Cause string

// The causes.
const (
	CauseReady   Cause = "Ready"
	CauseTimeout Cause = "Timeout"
	CauseBypass  Cause = "Bypass"
	// CauseRegateOff opens a node that was gated again under a setting which has since been switched off.
	CauseRegateOff Cause = "RegateOff"
)

// Decision is where a gated node stands.
type Decision struct {
	// Cause is set if the gate's conditions for opening hold.
	Cause Cause `json:"cause,omitempty"`
	// Open is set if the taint is to be removed now.
	Open bool `json:"-"`

	Phase   Phase  `json:"phase"`
	Reason  Reason `json:"reason,omitempty"`
	Message string `json:"message"`
	// Since is when the node was gated.
	Since time.Time `json:"since"`
	// Deadline is when it times out if nothing changes. It is zero once every check holds, and while no clock runs.
	Deadline time.Time `json:"deadline,omitzero"`
	Findings []Finding `json:"checks"`

	clocks clocks
}

// Finding is the result of the checks on one thing that a node waits for.
type Finding struct {
	Subject string `json:"subject"`
	// Held are the facts that hold, up to Failed, the first that does not.
	Held    []string `json:"held,omitempty"`
	Failed  string   `json:"failed,omitempty"`
	Reason  Reason   `json:"reason,omitempty"`
	Message string   `json:"message,omitempty"`
}

// Decide judges a node that carries the gate.
func Decide(snapshot Snapshot) Decision {
	d := Decision{Since: view.Latest(snapshot.Node.CreationTimestamp.Time, snapshot.Node.TaintedLate[snapshot.Gate.Taint.Key])}
	all := runChecks(snapshot)
	for _, r := range all {
		d.Findings = append(d.Findings, r.Finding)
	}
	if snapshot.Previous != nil {
		d.clocks = snapshot.Previous.clocks
	}
	d.clocks = d.clocks.advance(snapshot, all)
	if first := all.first(); first != nil {
		d.Phase, d.Reason, d.Message = first.phase, first.Reason, first.Subject+": "+first.Message
		d.Deadline = d.clocks.deadline(snapshot, all)
		if !d.Deadline.IsZero() && !snapshot.Now.Before(d.Deadline) {
			d.Phase = TimedOut
		}
	} else {
		d.Phase, d.Message = Opening, "every required pod is Ready"
	}
	d.Cause = d.cause(snapshot)
	// A dry run keeps us from changing a taint, and not a person.
	d.Open = d.Cause != "" && (!snapshot.Gate.DryRun || d.Cause == CauseBypass)
	switch {
	case d.Cause == CauseReady && !d.Open:
		d.Phase, d.Reason, d.Message = Blocked, DryRun, "every required pod is Ready, and gate.dryRun is set"
	case d.Open && snapshot.RemovalRefused != "":
		d.Phase, d.Reason, d.Message = Blocked, RemovalRefused, fmt.Sprintf("the taint cannot be removed: %s", snapshot.RemovalRefused)
	}
	return d
}

// cause is why the gate should open now, or empty.
func (d Decision) cause(snapshot Snapshot) Cause {
	gate := snapshot.Gate
	switch {
	case snapshot.bypassed() && (d.Reason != "" || gate.DryRun):
		return CauseBypass
	case d.Reason == "":
		return CauseReady
	case regateSwitchedOff(snapshot):
		return CauseRegateOff
	// A timeout says that we looked and found no Ready pod, which we cannot while blind.
	case d.Phase == TimedOut && gate.OnTimeout == config.TimeoutRemove && !d.clocks.blind:
		return CauseTimeout
	default:
		return ""
	}
}
