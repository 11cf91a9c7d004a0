package view

import (
	"encoding/json"
	"time"
)

// Origin says why we created a pod, and what the node had before. It is stored
// on the pod as JSON, so that the cluster shows the whole story after a restart.
type Origin struct {
	Why Why `json:"why"`
	// Attempt is the record's Since at the time.
	Attempt time.Time `json:"attempt"`
	// Replaced is the ID of the revision that the node ran before we updated it, if that is known.
	Replaced string `json:"replaced,omitempty"`
	// Kept is set if the node had stayed on that revision because a later one failed or did not fit.
	Kept bool `json:"kept,omitempty"`
	// Was is the state of the node's pod before we updated it.
	Was PodState `json:"was"`
	// InOutage is set if the node's pod was failing, and so were most others.
	InOutage bool `json:"inOutage,omitempty"`
	// Drivers are the required CSI drivers that the node had then.
	Drivers []string `json:"drivers,omitempty"`
	// Restores counts how often this attempt has gone back on this node.
	Restores int `json:"restores,omitempty"`
	// Lasted is the longest time for which the failing pod that this one replaces had worked.
	Lasted time.Duration `json:"lasted,omitempty"`

	// The rest is set for a restore only. At is its start, and names its experiment.
	At      time.Time `json:"at,omitzero"`
	Cause   Cause     `json:"cause,omitempty"`
	Message string    `json:"message,omitempty"`
	// AfterOutage is set if the new pod had been failing through an outage of old and new pods.
	AfterOutage bool `json:"afterOutage,omitempty"`
	// Controls is how many other new pods were failing then, and were left as they were.
	Controls int `json:"controls,omitempty"`
}

// Why is the reason for which a pod was created.
type Why string

// The reasons.
const (
	// Update brings the node to the revision that is being rolled out.
	Update Why = "Update"
	// Recreate replaces a failing pod with another of the same revision.
	Recreate Why = "Recreate"
	// Restore takes the node back to an earlier revision.
	Restore Why = "Restore"
)

// PodState is how well a replaced pod was doing.
type PodState string

// The states.
const (
	WasReady PodState = "Ready"
	// WasUnready had been Ready until a moment before.
	WasUnready PodState = "Unready"
	// WasFailing had been in trouble for a while, so the node may be at fault.
	WasFailing PodState = "Failing"
	// WasAbsent stands for no pod, or for one that was still starting.
	WasAbsent PodState = "Absent"
)

// Cause is why a node is restored.
type Cause string

// The causes.
const (
	// PodFailed and PullFailed start an experiment. The second can give no answer.
	PodFailed  Cause = "PodFailed"
	PullFailed Cause = "RegistryUnreachable"
	// FailedBefore is for a node with a confirmed failure, to which the new revision has come back.
	FailedBefore Cause = "FailedBefore"
	NoRoom       Cause = "NoRoom"
	PodRejected  Cause = "PodRejected"
)

// Experiment reports whether the pod was created to tell a bad node from a bad release.
func (o *Origin) Experiment() bool {
	return o != nil && o.Why == Restore && (o.Cause == PodFailed || o.Cause == PullFailed)
}

// parseOrigin returns nil for a pod with no such annotation, or with one that is damaged.
func parseOrigin(annotation string) *Origin {
	var o Origin
	if annotation == "" || json.Unmarshal([]byte(annotation), &o) != nil {
		return nil
	}
	o.Why, o.Replaced, o.Was, o.Message = intern(o.Why), intern(o.Replaced), intern(o.Was), Line(o.Message)
	return &o
}
