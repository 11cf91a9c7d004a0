package daemon

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// The conditions that we keep on a DaemonSet.
const (
	// RolledOut is true once the ConfigMap's template is on every node that can take it. Its reason is the phase.
	RolledOut appsv1.DaemonSetConditionType = "RolledOut"
	// RolloutFailed is true while the ConfigMap's template stands rejected.
	RolloutFailed appsv1.DaemonSetConditionType = "RolloutFailed"
	// RolloutStalled is true while a rollout needs a person.
	RolloutStalled appsv1.DaemonSetConditionType = "RolloutStalled"
	// NodesSkipped is true while some node cannot take the new pod.
	NodesSkipped appsv1.DaemonSetConditionType = "NodesSkipped"
)

var conditionTypes = []appsv1.DaemonSetConditionType{RolledOut, RolloutFailed, RolloutStalled, NodesSkipped}

// statusInterval is the least time between two status writes that change no phase.
const statusInterval = time.Second

// Condition returns a DaemonSet's condition of a type, or a zero one.
func Condition(ds *appsv1.DaemonSet, kind appsv1.DaemonSetConditionType) appsv1.DaemonSetCondition {
	for _, c := range ds.Status.Conditions {
		if c.Type == kind {
			return c
		}
	}
	return appsv1.DaemonSetCondition{}
}

func othersConditions(ds *appsv1.DaemonSet) []appsv1.DaemonSetCondition {
	return slices.DeleteFunc(slices.Clone(ds.Status.Conditions), func(c appsv1.DaemonSetCondition) bool { return slices.Contains(conditionTypes, c.Type) })
}

func conditions(ds *appsv1.DaemonSet, report plan.Report, failure *plan.Failure) []appsv1.DaemonSetCondition {
	all := othersConditions(ds)
	set := func(kind appsv1.DaemonSetConditionType, holds bool, reason, message string) {
		c := appsv1.DaemonSetCondition{Type: kind, Status: corev1.ConditionFalse, Reason: reason, Message: message, LastTransitionTime: metav1.Now()}
		if holds {
			c.Status = corev1.ConditionTrue
		}
		if before := Condition(ds, kind); before.Status == c.Status {
			c.LastTransitionTime = before.LastTransitionTime
		}
		all = append(all, c)
	}
	set(RolledOut, report.Phase == plan.PhaseComplete, string(report.Phase), report.Message)
	switch {
	case failure == nil:
		set(RolloutFailed, false, "NoFailure", "")
	case failure.RolledBack:
		set(RolloutFailed, true, string(plan.PhaseRolledBack), failure.Message)
	default:
		set(RolloutFailed, true, string(plan.PhasePaused), failure.Message)
	}
	switch stalled := report.Phase == plan.PhaseStalled; {
	case stalled && len(report.Blocking) > 0:
		set(RolloutStalled, true, string(report.Blocking[0].Reason), report.Message)
	case stalled || report.Phase == plan.PhaseWaiting:
		set(RolloutStalled, true, string(report.Phase), report.Message)
	default:
		set(RolloutStalled, false, "NotStalled", "")
	}
	if len(report.Skipped) > 0 {
		set(NodesSkipped, true, string(report.Skipped[0].Reason), plan.Summarize(report.Skipped))
	} else {
		set(NodesSkipped, false, "NoneSkipped", "")
	}
	return all
}

func (w *worker) report(ctx context.Context, report plan.Report) {
	w.metrics.setReport(w.key, report)
	live := w.cache.DaemonSets.Latest(w.key.Namespace, w.key.Name, w.written)
	if live == nil || live.UID != w.live.UID {
		return
	}
	wanted := live.Status
	if !w.basis.Builtin {
		wanted = report.Status
		wanted.ObservedGeneration, wanted.CollisionCount = w.live.Generation, live.Status.CollisionCount
	}
	wanted.Conditions = conditions(live, report, w.basis.Record.Failure)
	if equality.Semantic.DeepEqual(wanted, live.Status) {
		return
	}
	if next := w.reportedAt.Add(statusInterval); Condition(live, RolledOut).Reason == string(report.Phase) && time.Now().Before(next) {
		w.wantWhole(next, true)
		return
	}
	status := patch.Object{"conditions": wanted.Conditions}
	if !w.basis.Builtin {
		// Spelled out, since the API type leaves out a count that has fallen to zero.
		status["observedGeneration"], status["desiredNumberScheduled"] = wanted.ObservedGeneration, wanted.DesiredNumberScheduled
		status["currentNumberScheduled"], status["updatedNumberScheduled"] = wanted.CurrentNumberScheduled, wanted.UpdatedNumberScheduled
		status["numberMisscheduled"], status["numberReady"] = wanted.NumberMisscheduled, wanted.NumberReady
		status["numberAvailable"], status["numberUnavailable"] = wanted.NumberAvailable, wanted.NumberUnavailable
	}
	w.reportedAt = time.Now()
	if err := w.patchStatus(ctx, patch.Object{"metadata": patch.Object{"uid": live.UID}, "status": status}); err != nil {
		if ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot write the status; will try again")
		}
		w.wantWhole(time.Now().Add(statusInterval), true)
		return
	}
	for _, kind := range []appsv1.DaemonSetConditionType{RolloutStalled, NodesSkipped} {
		if now, before := Condition(w.written, kind), Condition(live, kind); now.Status == corev1.ConditionTrue && now.Reason != before.Reason {
			w.options.Events.Event(live, corev1.EventTypeWarning, string(kind), now.Message)
		}
	}
}

// announce tells of a turn in a revision's life.
func (w *worker) announce(ctx context.Context, entry plan.Entry) {
	eventType, message := corev1.EventTypeNormal, ""
	switch entry.Verdict {
	case plan.Started:
		message = strings.TrimSpace(fmt.Sprintf("Rolling out revision %s %s", entry.Revision, entry.Message))
	case plan.Promoted:
		message = fmt.Sprintf("Promoted revision %s: %s", entry.Revision, entry.Message)
	case plan.Completed:
		message = fmt.Sprintf("Revision %s is on every node that can take it", entry.Revision)
	case plan.Failed:
		eventType, message = corev1.EventTypeWarning, "Stopped: "+entry.Message
	case plan.RolledBack:
		eventType, message = corev1.EventTypeWarning, "Rolling back: "+entry.Message
	}
	klog.FromContext(ctx).Info(message)
	w.metrics.countVerdict(w.key, entry.Verdict)
	if w.live != nil {
		w.options.Events.Event(w.live, eventType, string(entry.Verdict), message)
	}
}
