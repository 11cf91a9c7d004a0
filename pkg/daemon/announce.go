package daemon

// This file turns what has changed in a record into events.

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

func (k *recordKeeper) announce(ctx context.Context, before, record plan.Record) {
	for _, finding := range record.Findings {
		// A revision that only adds tolerations takes over the failures of the one before.
		inherited := finding.Kind == plan.Confirmed && record.Proven.ID != before.Proven.ID
		if !inherited && !slices.Contains(before.Findings, finding) {
			k.announceFinding(ctx, finding)
		}
	}
	for _, check := range record.Checks {
		if !slices.ContainsFunc(before.Checks, func(c plan.CheckState) bool { return c.Name == check.Name && c.Result == check.Result }) {
			k.announceCheck(ctx, record.Target().ID, check)
		}
	}
	k.announceSteps(ctx, record.Target().ID, before.Steps, record.Steps)
	// Of the entries that one change adds, the last says what happened.
	if last := len(record.History) - 1; last >= 0 && (len(before.History) == 0 || !sameEntry(record.History[last], before.History[len(before.History)-1])) {
		k.announceEntry(ctx, record.History[last])
	}
}

func (k *recordKeeper) announceCheck(ctx context.Context, revision plan.RevisionID, check plan.CheckState) {
	message := fmt.Sprintf("For revision %s, %s", revision, check)
	switch check.Result {
	case plan.Pass:
		k.object.event(ctx, corev1.EventTypeNormal, "CheckPassed", message)
	case plan.Fail:
		k.object.event(ctx, corev1.EventTypeWarning, "CheckFailed", message)
	case plan.NoAnswer:
		k.object.event(ctx, corev1.EventTypeWarning, "CheckUnanswered", message)
	}
}

func (k *recordKeeper) announceSteps(ctx context.Context, revision plan.RevisionID, before, now plan.Steps) {
	tell := func(reason, format string, args ...any) {
		k.object.event(ctx, corev1.EventTypeNormal, reason, fmt.Sprintf(format, args...))
	}
	switch name := now.Current.Name; {
	// One that needs an approval has been announced, and the last one is followed by Promoted.
	case len(now.Done) > len(before.Done) && before.PassedAt.IsZero():
		tell("StepPassed", "Revision %s has passed step %s", revision, before.Current.Name)
	case before.Began.IsZero() && !now.Began.IsZero():
		tell("StepStarted", "Revision %s goes to step %s: %s", revision, name, now.Current.About)
	case before.SoakSince.IsZero() && !now.SoakSince.IsZero():
		tell("StepReached", "Revision %s is available on the nodes of step %s", revision, name)
	case !before.AwaitsApproval() && now.AwaitsApproval() && !now.EmptySince.IsZero():
		tell("ApprovalNeeded", "Revision %s has no usable node left in step %s, and waits for `rollout approve`", revision, name)
	case !before.AwaitsApproval() && now.AwaitsApproval():
		tell("ApprovalNeeded", "Revision %s has passed step %s, and waits for `rollout approve`", revision, name)
	case before.ApprovedAt.IsZero() && !now.ApprovedAt.IsZero():
		tell("StepApproved", "Step %s of revision %s is approved", name, revision)
	}
}

func sameEntry(a, b plan.Entry) bool {
	return a.Time.Equal(b.Time) && a.Verdict == b.Verdict && a.Revision == b.Revision
}

// announceEntry tells of a turn in a revision's life.
func (k *recordKeeper) announceEntry(ctx context.Context, entry plan.Entry) {
	eventType, message := corev1.EventTypeNormal, ""
	switch entry.Verdict {
	case plan.Started:
		message = strings.TrimSpace(fmt.Sprintf("Rolling out revision %s %s", entry.Revision, entry.Message))
	case plan.Promoted:
		message = fmt.Sprintf("Promoted revision %s: %s", entry.Revision, entry.Message)
	case plan.Completed:
		message = strings.TrimSuffix(fmt.Sprintf("Revision %s is on every node that can take it; %s", entry.Revision, entry.Message), "; ")
		if entry.StoredOnly {
			message = fmt.Sprintf("Revision %s is stored; %s", entry.Revision, entry.Message)
		}
	case plan.Failed:
		eventType, message = corev1.EventTypeWarning, "Stopped: "+entry.Message
	case plan.RolledBack:
		eventType, message = corev1.EventTypeWarning, "Rolling back: "+entry.Message
	}
	k.metrics.countVerdict(k.key, entry.Verdict)
	k.object.event(ctx, eventType, string(entry.Verdict), message)
}

func (k *recordKeeper) announceFinding(ctx context.Context, f plan.Finding) {
	k.metrics.countFinding(k.key, f.Kind)
	switch f.Kind {
	case plan.Confirmed:
		k.object.event(ctx, corev1.EventTypeWarning, "FailureConfirmed", fmt.Sprintf("Revision %s failed on node %s, which keeps the previous revision: %s", f.Revision, f.Node, f.Message))
	case plan.BadNode:
		k.object.event(ctx, corev1.EventTypeWarning, "BadNode", fmt.Sprintf("The failure of revision %s on node %s is blamed on the node: %s", f.Revision, f.Node, f.Message))
	case plan.Inconclusive:
		k.object.event(ctx, corev1.EventTypeNormal, "FailureNotConfirmed", fmt.Sprintf("The failure of revision %s on node %s does not count: %s", f.Revision, f.Node, f.Message))
	case plan.Skipped:
		k.object.event(ctx, corev1.EventTypeNormal, "NodeSkipped", fmt.Sprintf("The rollout of revision %s goes on without node %s, by rollout skip", f.Revision, f.Node))
	}
}
