package config

import (
	"encoding/json"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// Gate holds the settings under `gate:`.
type Gate struct {
	Taint corev1.Taint `json:"taint"`
	// Require is as the user wrote it; [DaemonSet.Required] is its meaning.
	Require           []string        `json:"require,omitempty"`
	CSIDrivers        []string        `json:"csiDrivers,omitempty"`
	IfIneligible      IfIneligible    `json:"ifIneligible"`
	SchedulingTimeout metav1.Duration `json:"schedulingTimeout"`
	ReadinessTimeout  metav1.Duration `json:"readinessTimeout"`
	OnTimeout         OnTimeout       `json:"onTimeout"`
	Placement         Placement       `json:"placement"`
	DryRun            bool            `json:"dryRun,omitempty"`
	// Rules is empty and not nil after [Parse] has read `rules: []`.
	Rules  []Rule `json:"rules,omitempty"`
	Regate Regate `json:"regate,omitzero"`
}

// UnmarshalJSON gives a setting its default if the stored form, being older, lacks it.
func (g *Gate) UnmarshalJSON(data []byte) error {
	type plain Gate
	*g = DefaultGate()
	// The taint is always stored, and one with no value must not get the default's.
	g.Taint.Value = ""
	return json.Unmarshal(data, (*plain)(g))
}

// Is reports whether a taint is the gate, which is known by its key alone.
func (g Gate) Is(taint corev1.Taint) bool { return taint.Key == g.Taint.Key }

// Closes reports whether the node carries the gate.
func (g Gate) Closes(node *corev1.Node) bool { return slices.ContainsFunc(node.Spec.Taints, g.Is) }

// Toleration lets a pod through the gate, whatever its value and effect.
func (g Gate) Toleration() corev1.Toleration {
	return corev1.Toleration{Key: g.Taint.Key, Operator: corev1.TolerationOpExists}
}

// Rollout holds the settings under `rollout:`.
type Rollout struct {
	CanaryNodes      intstr.IntOrString `json:"canaryNodes"`
	CanarySoak       metav1.Duration    `json:"canarySoak"`
	ProgressDeadline metav1.Duration    `json:"progressDeadline"`
	OnFailure        OnFailure          `json:"onFailure"`
	SurgeFallback    SurgeFallback      `json:"surgeFallback"`
	MaxShrink        intstr.IntOrString `json:"maxShrink"`
	Paused           bool               `json:"paused,omitempty"`
	MaxFailed        intstr.IntOrString `json:"maxFailed"`
	Watch            metav1.Duration    `json:"watch"`
	PrePull          bool               `json:"prePull,omitempty"`
	// Staging is nil while all of it has its defaults: see [Rollout.Staged]. It is a pointer so that a Rollout can be compared.
	Staging *Staging `json:"staging,omitempty"`
}

// UnmarshalJSON gives a setting its default if the stored form, being older, lacks it.
func (r *Rollout) UnmarshalJSON(data []byte) error {
	type plain Rollout
	*r = DefaultRollout()
	return json.Unmarshal(data, (*plain)(r))
}

// IfIneligible says what a required DaemonSet means to a node that its selector excludes.
type IfIneligible string

// The values of gate.ifIneligible.
const (
	IneligibleHold IfIneligible = "hold"
	IneligibleSkip IfIneligible = "skip"
)

// OnTimeout says what becomes of the gate when one of its clocks runs out.
type OnTimeout string

// The values of gate.onTimeout.
const (
	TimeoutKeep   OnTimeout = "keep"
	TimeoutRemove OnTimeout = "remove"
)

// Placement says who creates pods on gated nodes.
type Placement string

// The values of gate.placement.
const (
	PlacementController Placement = "controller"
	PlacementBuiltin    Placement = "builtin"
)

// OnFailure says what follows a failed release.
type OnFailure string

// The values of rollout.onFailure.
const (
	FailureRollback OnFailure = "rollback"
	FailurePause    OnFailure = "pause"
)

// SurgeFallback says what becomes of a node that cannot hold two pods.
type SurgeFallback string

// The values of rollout.surgeFallback.
const (
	FallbackSkip    SurgeFallback = "skip"
	FallbackReplace SurgeFallback = "replace"
)

// DefaultGate is the gate of a ConfigMap that says nothing about it.
func DefaultGate() Gate {
	return Gate{
		Taint:             corev1.Taint{Key: "agent.datadoghq.com/not-ready", Value: "presence", Effect: corev1.TaintEffectNoSchedule},
		IfIneligible:      IneligibleHold,
		SchedulingTimeout: metav1.Duration{Duration: 5 * time.Minute},
		ReadinessTimeout:  metav1.Duration{Duration: 10 * time.Minute},
		OnTimeout:         TimeoutKeep,
		Placement:         PlacementController,
	}
}

// DefaultRollout is the rollout of a ConfigMap that says nothing about it.
func DefaultRollout() Rollout {
	return Rollout{
		CanaryNodes:      intstr.FromInt32(1),
		ProgressDeadline: metav1.Duration{Duration: 10 * time.Minute},
		OnFailure:        FailureRollback,
		SurgeFallback:    FallbackSkip,
		MaxShrink:        intstr.FromString("50%"),
		MaxFailed:        intstr.FromString("1%"),
		Watch:            metav1.Duration{Duration: 30 * time.Minute},
	}
}
