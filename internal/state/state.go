// Package state keeps what must outlive a restart, in one ConfigMap.
package state

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// format goes up only with a change that an older release would misread, and
// Decode must then migrate from every earlier one.
const format = 1

const (
	formatKey  = "format"
	contentKey = "state.json.gz"
)

// ErrNewer marks state that a later release wrote, which must be left as it is.
var ErrNewer = errors.New("the state was written by a later release")

// State is never changed once it is shared.
type State struct {
	// Accepted is the last good input, or nil if there has been none.
	Accepted *Accepted `json:"accepted,omitempty"`
	// Refusal is set while the ConfigMap's content is refused.
	Refusal *Refusal                   `json:"refusal,omitempty"`
	Records map[config.Key]plan.Record `json:"records,omitempty"`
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
	for _, ds := range in.DaemonSets {
		if key := ds.Key(); ds.Required {
			next.RequiredSince[key] = now
			if carried && !last.RequiredSince[key].IsZero() {
				next.RequiredSince[key] = last.RequiredSince[key]
			}
		}
	}
	s.Accepted, s.Refusal = next, nil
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
		if s.Accepted != nil && record.Released == s.Accepted.UID {
			return true
		}
	}
	return false
}

// Encode writes the state into a ConfigMap. It is compressed because it holds
// each template up to four times.
func (s *State) Encode(cm *corev1.ConfigMap) error {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	if err := errors.Join(json.NewEncoder(w).Encode(s), w.Close()); err != nil {
		return err
	}
	cm.Data = map[string]string{formatKey: strconv.Itoa(format)}
	cm.BinaryData = map[string][]byte{contentKey: packed.Bytes()}
	return nil
}

// Decode reads the state from its ConfigMap.
func Decode(cm *corev1.ConfigMap) (*State, error) {
	switch version, err := strconv.Atoi(cm.Data[formatKey]); {
	case err != nil || version < 1:
		return nil, fmt.Errorf("ConfigMap %s/%s has no format version", cm.Namespace, cm.Name)
	case version > format:
		return nil, fmt.Errorf("%w: ConfigMap %s/%s has format %d, and this release reads up to %d; run the later release, or delete that ConfigMap to start from the live DaemonSets",
			ErrNewer, cm.Namespace, cm.Name, version, format)
	}
	s, err := unpack(cm.BinaryData[contentKey])
	if err != nil {
		return nil, fmt.Errorf("ConfigMap %s/%s is damaged: %w", cm.Namespace, cm.Name, err)
	}
	return s, nil
}

func unpack(packed []byte) (*State, error) {
	const largest = 128 << 20
	r, err := gzip.NewReader(bytes.NewReader(packed))
	if err != nil {
		return nil, err
	}
	text, err := io.ReadAll(io.LimitReader(r, largest))
	if err != nil {
		return nil, err
	}
	s := &State{}
	if err := json.Unmarshal(text, s); err != nil {
		return nil, err
	}
	for key, record := range s.Records {
		if record.Desired == nil || record.Proven == nil {
			return nil, fmt.Errorf("the record of %s lacks a revision", key)
		}
	}
	if s.Accepted != nil && slices.ContainsFunc(s.Accepted.DaemonSets, func(ds config.DaemonSet) bool { return ds.Manifest == nil }) {
		return nil, errors.New("the accepted input lacks a manifest")
	}
	return s, nil
}
