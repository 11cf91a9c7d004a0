package simulation

import (
	"context"
	"strings"
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/placeholder"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// monitor is whatever answers the checks.
type monitor struct{ w *world }

func (m monitor) Ask(ctx context.Context, check config.Check, subject placeholder.Subject) (plan.Result, string) {
	asked := time.Now()
	result, err := request(ctx, m.w, "check "+subject.DaemonSet+" "+check.Name, func() (plan.Result, error) { return m.answer(subject, asked), nil })
	switch {
	case err != nil:
		return plan.NoAnswer, "the request failed"
	case result == plan.Fail:
		return result, "too many errors"
	case result == plan.Pass:
		return result, ""
	}
	select {
	case <-time.After(check.Timeout.Duration):
	case <-ctx.Done():
	}
	return plan.NoAnswer, "no reply in time"
}

func (m monitor) answer(subject placeholder.Subject, asked time.Time) plan.Result {
	w, set := m.w, m.w.set(subject.DaemonSet)
	wanted, _, _ := strings.Cut(set.revisionNames[subject.Revision], "-")
	w.note("monitor: is asked about %s in step %s on %v", wanted, subject.Step, subject.Nodes)
	switch {
	case w.lasts(w.faults.monitor):
		return plan.NoAnswer
	case set.flaws[wanted] == leaks, set.flaws[wanted] == leaksUnderLoad && len(subject.Nodes) > 3:
		w.noteFailure(set, wanted, subject.Nodes[0])
		return plan.Fail
	case w.lasts(w.faults.falseAlarm):
		return plan.Fail
	default:
		set.steps.passAskedAt = asked
		return plan.Pass
	}
}
