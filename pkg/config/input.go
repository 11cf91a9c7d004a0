// Package config turns the user's ConfigMap into validated values, or into
// errors that say where the mistake is and how to mend it. It does no I/O.
package config

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
)

// SettingsKey is the one ConfigMap key that holds settings and not manifests.
const SettingsKey = "config.yaml"

// Input is everything that a ConfigMap asks for, with defaults filled in.
// Its JSON form is part of the stored state's format.
type Input struct {
	Gate Gate `json:"gate"`
	// DaemonSets is sorted by namespace and name. It is empty only for the gate
	// alone: a ConfigMap with rules and no manifests.
	DaemonSets []DaemonSet `json:"daemonSets"`
	// NotApplied names, as "Kind name", the objects that are no DaemonSet.
	NotApplied []string `json:"notApplied,omitempty"`
	// TaintOmitted is set by [Parse] if the settings do not give gate.taint.
	TaintOmitted bool `json:"-"`
}

// DaemonSet is one manifest with the settings that apply to it.
type DaemonSet struct {
	// Manifest has a namespace, and none of the fields that a server sets.
	Manifest *appsv1.DaemonSet `json:"manifest"`
	// Source is the ConfigMap key that held the manifest.
	Source string `json:"source"`
	// Required is set if every node waits for it. Rules can make some nodes wait for it as well.
	Required bool    `json:"required"`
	Rollout  Rollout `json:"rollout"`
}

// Key is the DaemonSet's namespace and name.
func (d DaemonSet) Key() Key {
	return Key{Namespace: d.Manifest.Namespace, Name: d.Manifest.Name}
}

// Find returns the DaemonSet with the given key. A nil Input holds none.
func (in *Input) Find(key Key) (DaemonSet, bool) {
	if in != nil {
		for _, d := range in.DaemonSets {
			if d.Key() == key {
				return d, true
			}
		}
	}
	return DaemonSet{}, false
}

// Resolve finds the one DaemonSet that NAME or NAMESPACE/NAME means. Its error is a [Problem].
func (in *Input) Resolve(name string) (*DaemonSet, error) {
	ds, problem := in.resolve(name)
	if ds == nil {
		return nil, problem
	}
	return ds, nil
}

func (in *Input) resolve(name string) (*DaemonSet, Problem) {
	var found *DaemonSet
	var all []string
	for i := range in.DaemonSets {
		ds := &in.DaemonSets[i]
		all = append(all, ds.Key().String())
		if name != ds.Manifest.Name && name != ds.Key().String() {
			continue
		}
		if found != nil {
			return nil, Problem{Cause: fmt.Sprintf("%q could be %s or %s", name, found.Key(), ds.Key()), Mend: "write NAMESPACE/NAME"}
		}
		found = ds
	}
	if found != nil {
		return found, Problem{}
	}
	problem := Problem{Cause: fmt.Sprintf("no DaemonSet %q is in the ConfigMap", name), Mend: "add its manifest"}
	if len(all) > 0 {
		problem.Mend = "name one of " + strings.Join(all, ", ")
	}
	return nil, problem
}

// Parse reads a ConfigMap whole. Its error is a [Problems].
func Parse(cm *corev1.ConfigMap) (*Input, error) {
	files := files(cm)
	size := 0
	for _, content := range files {
		size += len(content)
	}
	if size > maxBytes {
		return nil, Problems{{
			Cause: fmt.Sprintf("the input has %d bytes, and the limit is %d", size, maxBytes),
			Mend:  "keep only the DaemonSets and " + SettingsKey,
		}}
	}

	r := newReader()
	in := &Input{}
	for _, key := range slices.Sorted(maps.Keys(files)) {
		if key == SettingsKey {
			continue
		}
		for _, doc := range r.documents(key, files[key]) {
			r.readObject(doc, cm.Namespace, in)
		}
	}
	r.readSettings(files[SettingsKey], in)
	if len(in.DaemonSets) == 0 && !slices.ContainsFunc(in.Gate.Rules, Rule.Waits) && len(r.problems) == 0 {
		r.problems = append(r.problems, Problem{
			Cause: "the ConfigMap holds no DaemonSet",
			Mend:  "add a manifest, or gate.rules to use the gate alone; to hand the DaemonSets back, run `ds-readiness-controller release`",
		})
	}
	if len(r.problems) > 0 {
		return nil, r.found()
	}
	slices.SortFunc(in.DaemonSets, func(a, b DaemonSet) int { return a.Key().Compare(b.Key()) })
	return in, nil
}

// Digest identifies a ConfigMap's exact content.
func Digest(cm *corev1.ConfigMap) string {
	files := files(cm)
	sum := sha256.New()
	for _, key := range slices.Sorted(maps.Keys(files)) {
		sum.Write(fmt.Appendf(nil, "%s\x00%d\x00", key, len(files[key])))
		sum.Write(files[key])
	}
	return hex.EncodeToString(sum.Sum(nil)[:12])
}

func files(cm *corev1.ConfigMap) map[string][]byte {
	all := make(map[string][]byte, len(cm.Data)+len(cm.BinaryData))
	maps.Copy(all, cm.BinaryData)
	for key, text := range cm.Data {
		all[key] = []byte(text)
	}
	return all
}
