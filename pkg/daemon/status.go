package daemon

import (
	"context"
	"reflect"
	"slices"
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
	// RolloutWaiting is there only while a rollout waits for something other than its pods. Its reason is a [plan.Wait].
	RolloutWaiting appsv1.DaemonSetConditionType = "RolloutWaiting"
)

var conditionTypes = []appsv1.DaemonSetConditionType{RolledOut, RolloutFailed, RolloutStalled, NodesSkipped, RolloutWaiting}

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
	if report.WaitingFor != plan.WaitsForNothing && report.WaitingFor != plan.WaitsForPods {
		set(RolloutWaiting, true, string(report.WaitingFor), report.Message)
	}
	return all
}

// statusWriter reports a rollout on its DaemonSet and in the metrics.
type statusWriter struct {
	*scope
	object    *daemonSetObject
	writtenAt time.Time
	// shown is the last report that a version of the DaemonSet was found to show. Most plans repeat it.
	shown   plan.Report
	shownOn *appsv1.DaemonSet
	// measured is the report that the metrics show.
	measured plan.Report
}

// write returns when to come back with another report, or zero.
func (s *statusWriter) write(ctx context.Context, snapshot *plan.Snapshot, report plan.Report) (again time.Time) {
	live := s.object.latest()
	if live == nil || live.UID != s.object.live.UID || live == s.shownOn && reflect.DeepEqual(report, s.shown) {
		return time.Time{}
	}
	s.metrics.setReport(s.key, report, snapshot.Record.Failure)
	s.metrics.setStep(s.key, s.measured, report)
	// The metrics now differ from shown, so the next report must not be passed over.
	s.measured, s.shownOn = report, nil
	wanted := live.Status
	if !snapshot.Builtin {
		wanted = report.Status
		wanted.ObservedGeneration, wanted.CollisionCount = s.object.live.Generation, live.Status.CollisionCount
	}
	wanted.Conditions = conditions(live, report, snapshot.Record.Failure)
	if equality.Semantic.DeepEqual(wanted, live.Status) {
		s.shown, s.shownOn = report, live
		return time.Time{}
	}
	if next := s.writtenAt.Add(statusInterval); Condition(live, RolledOut).Reason == string(report.Phase) && time.Now().Before(next) {
		return next
	}
	status := patch.Object{"conditions": wanted.Conditions}
	if !snapshot.Builtin {
		// Spelled out, since the API type leaves out a count that has fallen to zero.
		status["observedGeneration"], status["desiredNumberScheduled"] = wanted.ObservedGeneration, wanted.DesiredNumberScheduled
		status["currentNumberScheduled"], status["updatedNumberScheduled"] = wanted.CurrentNumberScheduled, wanted.UpdatedNumberScheduled
		status["numberMisscheduled"], status["numberReady"] = wanted.NumberMisscheduled, wanted.NumberReady
		status["numberAvailable"], status["numberUnavailable"] = wanted.NumberAvailable, wanted.NumberUnavailable
	}
	s.writtenAt = time.Now()
	if err := s.object.patchStatus(ctx, patch.Object{"metadata": patch.Object{"uid": live.UID}, "status": status}); err != nil {
		if ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot write the status; will try again")
		}
		return time.Now().Add(statusInterval)
	}
	for _, kind := range []appsv1.DaemonSetConditionType{RolloutStalled, NodesSkipped} {
		if now, before := Condition(s.object.written, kind), Condition(live, kind); now.Status == corev1.ConditionTrue && now.Reason != before.Reason {
			s.Events.Event(live, corev1.EventTypeWarning, string(kind), now.Message)
		}
	}
	if report.WaitingFor == plan.WaitsForWindow && Condition(live, RolloutWaiting).Reason != string(plan.WaitsForWindow) {
		s.Events.Event(live, corev1.EventTypeNormal, "WindowClosed", report.Message)
	}
	return time.Time{}
}
