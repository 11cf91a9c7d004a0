// Package state keeps what must outlive a restart, in one ConfigMap.
package state

import (
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// State is never changed once it is shared.
type State struct {
	// Accepted is the last good input, or nil if there has been none.
	Accepted *Accepted `json:"accepted,omitempty"`
	// Refusal is set while the ConfigMap's content is refused.
	Refusal *Refusal              `json:"refusal,omitempty"`
	Records map[config.Key]Record `json:"records,omitempty"`
	// Blocked says what keeps us from managing a DaemonSet, such as a missing permission.
	Blocked map[config.Key]string `json:"blocked,omitempty"`
}

// Accepted is an input, and where it came from.
type Accepted struct {
	config.Input
	Digest string    `json:"digest"`
	UID    types.UID `json:"uid"`
	// RequiredSince is when the gate began to wait for each DaemonSet in today's way.
	RequiredSince map[config.Key]time.Time `json:"requiredSince"`
	// RulesSince is when the rules last began to ask for something more. It is zero if there are none.
	RulesSince time.Time `json:"rulesSince,omitzero"`
	// FormerTaintKeys are the last keys that the gate had before this one.
	FormerTaintKeys []string `json:"formerTaintKeys,omitempty"`
}

// Refusal says why some content of the ConfigMap was refused.
type Refusal struct {
	Digest  string `json:"digest"`
	Message string `json:"message"`
}

// Input is the last good input, or nil.
func (s *State) Input() *config.Input {
	if s.Accepted == nil {
		return nil
	}
	return &s.Accepted.Input
}

// Accept makes an input the last good one.
func (s *State) Accept(in *config.Input, cm *corev1.ConfigMap, now time.Time) {
	next := &Accepted{Input: *in, Digest: config.Digest(cm), UID: cm.UID, RequiredSince: map[config.Key]time.Time{}}
	last := s.Accepted
	// A gate that starts to ask for something else starts its clocks anew.
	carried := last != nil && last.Gate.Taint.Key == in.Gate.Taint.Key &&
		!slices.ContainsFunc(in.Gate.CSIDrivers, func(d string) bool { return !slices.Contains(last.Gate.CSIDrivers, d) }) &&
		(last.Gate.IfIneligible == in.Gate.IfIneligible || in.Gate.IfIneligible == config.IneligibleSkip)
	for _, key := range in.Awaited() {
		next.RequiredSince[key] = now
		if carried && !last.RequiredSince[key].IsZero() && last.requires(key) == next.requires(key) {
			next.RequiredSince[key] = last.RequiredSince[key]
		}
	}
	if len(in.Gate.Rules) > 0 {
		next.RulesSince = now
		if carried && !slices.ContainsFunc(in.Gate.Rules, func(r config.Rule) bool { return r.Waits() && !slices.ContainsFunc(last.Gate.Rules, r.WaitsLike) }) {
			next.RulesSince = last.RulesSince
		}
	}
	if last != nil {
		const kept = 10
		keys := slices.DeleteFunc(append(slices.Clone(last.FormerTaintKeys), last.Gate.Taint.Key), func(key string) bool { return key == in.Gate.Taint.Key })
		next.FormerTaintKeys = keys[max(0, len(keys)-kept):]
	}
	s.Accepted, s.Refusal = next, nil
}

// requires reports whether every node waits for a DaemonSet.
func (a *Accepted) requires(key config.Key) bool {
	ds, _ := a.Find(key)
	return ds.Required
}

// FormerGate returns the key of a former gate that a node has, which nothing removes, or "".
func (a *Accepted) FormerGate(node *corev1.Node) string {
	for _, taint := range node.Spec.Taints {
		if slices.Contains(a.FormerTaintKeys, taint.Key) {
			return taint.Key
		}
	}
	return ""
}

// Unreleased is the last good input without the DaemonSets that `release` has taken, or nil.
func (s *State) Unreleased() *config.Input {
	if s.Accepted == nil {
		return nil
	}
	in := s.Accepted.Input
	in.DaemonSets = slices.DeleteFunc(slices.Clone(in.DaemonSets), func(ds config.DaemonSet) bool { return s.Records[ds.Key()].released() == s.Accepted.UID })
	return &in
}

// Keys lists the DaemonSets that are in the input or have yet to be released.
func (s *State) Keys() []config.Key {
	keys := slices.AppendSeq(slices.Collect(maps.Keys(s.Records)), maps.Keys(s.Blocked))
	if s.Accepted != nil {
		for _, ds := range s.Accepted.DaemonSets {
			keys = append(keys, ds.Key())
		}
	}
	slices.SortFunc(keys, config.Key.Compare)
	return slices.Compact(keys)
}

// Released reports whether `release` has taken any DaemonSet from the accepted input.
func (s *State) Released() bool {
	for _, record := range s.Records {
		if s.Accepted != nil && record.released() == s.Accepted.UID {
			return true
		}
	}
	return false
}
