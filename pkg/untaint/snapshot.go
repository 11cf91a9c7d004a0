package untaint

import (
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// Snapshot is all that the decision for one node depends on.
type Snapshot struct {
	Now     time.Time
	Gate    config.Gate
	Node    *view.Node
	CSINode *view.CSINode // nil if there is none
	// DriversLoading is set until the CSINodes have been listed.
	DriversLoading bool
	// Required has each DaemonSet that every node waits for, and each that a rule names.
	Required []Required
	// RemovalRefused is the apiserver's answer, if it refused the last removal.
	RemovalRefused string

	// AcceptedRegate is gate.regate as the ConfigMap has it. After `release`, Gate lacks it; see [InForce].
	AcceptedRegate config.Regate

	// Began is when the controller started, and RulesSince when the rules last began to ask for more.
	Began, RulesSince time.Time
	// BypassEnd is when `gate bypass` ends.
	BypassEnd time.Time
	// Previous is the last decision since the node was gated, or nil.
	Previous *Decision
}

// loading reports whether a check may fail only because our caches are still filling.
func (s Snapshot) loading() bool {
	return s.DriversLoading || slices.ContainsFunc(s.Required, func(r Required) bool { return r.Loading })
}

func (s Snapshot) bypassed() bool { return s.Now.Before(s.BypassEnd) }

// Required is a DaemonSet that the gate waits for.
type Required struct {
	Key   config.Key
	Since time.Time // when it became required
	// ByRule is set if a node waits for it only where a rule says so.
	ByRule bool
	// Foreign is set if it is another team's, so that we neither place nor replace its pods.
	Foreign bool
	// Known is unset while it cannot be read. Either Loading is set then, or Denial may name the missing permission.
	Known, Loading bool
	Denial         string
	// UID is empty if it is not stored.
	UID         types.UID
	Constraints scheduling.Constraints
	// Pods are on the node, and may include those of other DaemonSets.
	Pods []*view.Pod
	// Refusal is admission's answer, if it refused the node's last pod.
	Refusal string
	// RollingSince is when our rollout of it began, or zero if none is under way.
	RollingSince time.Time

	selector *metav1.LabelSelector
}

// Stored fills in what the DaemonSet object says. It may be nil.
func (r Required) Stored(ds *appsv1.DaemonSet) Required {
	r.Known = true
	if ds != nil {
		r.UID, r.Constraints, r.selector = ds.UID, scheduling.For(&ds.Spec.Template.Spec), ds.Spec.Selector
	}
	return r
}

// has reports whether a pod is the DaemonSet's, or is on its way to being so in a hand-over.
func (r Required) has(pod *view.Pod) bool {
	switch {
	case r.UID == "":
		return false
	case r.Foreign:
		return pod.Controller.UID == r.UID
	case pod.Offered && pod.Controller.UID == "":
		selector, err := metav1.LabelSelectorAsSelector(r.selector)
		return err == nil && selector.Matches(labels.Set(pod.Labels))
	default:
		return pod.Controller.UID == r.UID || pod.Held(r.Key.Name)
	}
}
