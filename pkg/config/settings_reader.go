package config

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
)

// setting is one value of config.yaml, with its place.
type setting struct {
	r    *reader
	doc  Document
	path string
	raw  json.RawMessage
}

// fields says how to read each field that a map may have.
type fields map[string]func(setting)

// readSettings fills in the gate, and what applies to each of in's DaemonSets.
func (r *reader) readSettings(content []byte, in *Input) {
	// With a manifest refused, a name that seems unknown may well be right.
	manifestsRead := len(r.problems) == 0
	root := setting{r: r, doc: Document{key: SettingsKey}, raw: json.RawMessage("null")}
	for i, doc := range r.documents(SettingsKey, content) {
		switch {
		case doc.Kind() != "":
			r.refuse(doc, "", "this key is for settings, and holds a manifest", "give the manifest any other key")
		case i > 0:
			r.refuse(doc, "", "the settings are in more than one document", "remove the --- line")
		default:
			r.refuseRepeats(doc, doc.tree)
			root.doc, root.raw = doc, doc.JSON
		}
	}

	in.Gate, in.TaintOmitted = DefaultGate(), true
	rollout := DefaultRollout()
	var rules, overrides []setting
	root.read(fields{
		"gate":       func(s setting) { rules = s.readGate(in) },
		"rollout":    func(s setting) { s.readRollout(&rollout) },
		"daemonSets": func(s setting) { overrides = append(overrides, s) },
	})
	if !manifestsRead {
		return
	}
	for _, s := range rules {
		s.readRules(in)
	}
	for i := range in.DaemonSets {
		in.DaemonSets[i].Rollout = rollout
		in.DaemonSets[i].Required = len(in.Gate.Require) == 0 && !in.Gate.names(in.DaemonSets[i].Key())
	}
	for i, name := range in.Gate.Require {
		if ds := root.child(fmt.Sprintf("gate.require[%d]", i), nil).resolve(in, name); ds != nil {
			ds.Required = true
		}
	}
	for _, s := range overrides {
		s.readOverrides(in)
	}
	root.checkCombinations(in)
}

func (s setting) resolve(in *Input, name string) *DaemonSet {
	ds, problem := in.resolve(name)
	if ds == nil {
		s.refuse(problem.Cause, problem.Mend)
	}
	return ds
}

// readGate returns gate.rules unread, if that is set.
func (s setting) readGate(in *Input) (rules []setting) {
	g := &in.Gate
	s.read(fields{
		"taint":             func(s setting) { taint(&g.Taint)(s); in.TaintOmitted = false },
		"require":           list(&g.Require),
		"csiDrivers":        each(&g.CSIDrivers, setting.driver),
		"ifIneligible":      oneOf(&g.IfIneligible, IneligibleHold, IneligibleSkip),
		"schedulingTimeout": duration(&g.SchedulingTimeout, time.Second),
		"readinessTimeout":  duration(&g.ReadinessTimeout, time.Second),
		"onTimeout":         oneOf(&g.OnTimeout, TimeoutKeep, TimeoutRemove),
		"placement":         oneOf(&g.Placement, PlacementController, PlacementBuiltin),
		"dryRun":            boolean(&g.DryRun),
		"rules":             func(s setting) { rules = append(rules, s) },
		"regate":            func(s setting) { s.readRegate(&g.Regate) },
	})
	return rules
}

func (s setting) readRollout(r *Rollout) {
	staging := *r.Staged()
	known := fields{
		"canaryNodes":      amount(&r.CanaryNodes),
		"canarySoak":       duration(&r.CanarySoak, 0),
		"progressDeadline": duration(&r.ProgressDeadline, time.Second),
		"onFailure":        oneOf(&r.OnFailure, FailureRollback, FailurePause),
		"surgeFallback":    oneOf(&r.SurgeFallback, FallbackSkip, FallbackReplace),
		"maxShrink":        amount(&r.MaxShrink),
		"maxFailed":        amount(&r.MaxFailed),
		"watch":            duration(&r.Watch, 0),
		"paused":           boolean(&r.Paused),
		"prePull":          boolean(&r.PrePull),
	}
	maps.Copy(known, stagingFields(&staging))
	s.read(known)
	r.Staging = &staging
	if staging.isDefault() {
		r.Staging = nil
	}
	var here map[string]json.RawMessage
	_ = json.Unmarshal(s.raw, &here) // what is no map has been refused
	if here["canarySelector"] != nil || here["steps"] != nil {
		s.refuseTags()
	}
	if isZero(&r.CanaryNodes) {
		s.checkWithoutCanary(r, func(name string) bool { return here[name] != nil && string(here[name]) != "null" })
	}
}

// checkWithoutCanary refuses the settings that would have no effect. Those that an override only inherits are let through.
func (s setting) checkWithoutCanary(r *Rollout, setHere func(name string) bool) {
	if setHere("canarySoak") && r.CanarySoak.Duration > 0 {
		s.child("canarySoak", nil).refuse("with canaryNodes: 0 there is no canary to soak", "remove one of the two")
	}
	if setHere("canarySelector") && !r.Staged().CanarySelector.IsZero() {
		s.child("canarySelector", nil).refuse("with canaryNodes: 0 there is no canary to select", "remove one of the two")
	}
	if setHere("checks") && r.SkipsChecks() {
		s.child("checks", nil).refuse("with canaryNodes: 0 and no steps, the checks would never be asked", "add a step, or allow a canary")
	}
}

func (s setting) readOverrides(in *Input) {
	entries := s.entries()
	namedAs := map[*DaemonSet]string{}
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		entry := s.child(name, entries[name])
		ds := entry.resolve(in, name)
		if ds == nil {
			continue
		}
		if other, repeated := namedAs[ds]; repeated {
			entry.refuse(fmt.Sprintf("this DaemonSet is also named as %q", other), "keep one of the two")
		}
		namedAs[ds] = name
		entry.read(fields{"rollout": func(s setting) { s.readRollout(&ds.Rollout) }})
	}
}

func (s setting) refuse(cause, mend string) { s.r.refuse(s.doc, s.path, cause, mend) }

func (s setting) child(name string, raw json.RawMessage) setting {
	return setting{r: s.r, doc: s.doc, path: join(s.path, name), raw: raw}
}

func (s setting) entries() map[string]json.RawMessage {
	var entries map[string]json.RawMessage
	if json.Unmarshal(s.raw, &entries) != nil {
		s.refuse("this is no map of fields", "write each field as `name: value`, on an indented line of its own")
	}
	return entries
}

// read visits the fields that are present. One with no value keeps its default.
func (s setting) read(known fields) {
	entries := s.entries()
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		switch read := known[name]; {
		case read == nil:
			s.r.refuseUnknown(s.doc, s.path, name, slices.Sorted(maps.Keys(known)))
		case string(entries[name]) != "null":
			read(s.child(name, entries[name]))
		}
	}
}

// readWhole reads the fields of a list's entry, and reports whether they had no mistake. A field with
// no value is one: the entry would ask for less than it seems to, as when a file is cut short.
func (s setting) readWhole(known fields) bool {
	problems := len(s.r.problems)
	if s.read(known); len(s.r.problems) > problems {
		return false
	}
	entries := s.entries()
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		if string(entries[name]) == "null" {
			s.child(name, nil).refuse("this field has no value", "give it one, or remove it")
			return false
		}
	}
	return true
}

func (s setting) has(name string) bool { return s.entries()[name] != nil }

// text is the value as written, quoted or not.
func (s setting) text() string {
	var text string
	if json.Unmarshal(s.raw, &text) != nil {
		return string(s.raw)
	}
	return text
}

func oneOf[T ~string](into *T, a, b T) func(setting) {
	return func(s setting) {
		*into = T(s.text())
		if *into != a && *into != b {
			s.refuse(fmt.Sprintf("unknown value %q", *into), fmt.Sprintf("write %s or %s", a, b))
		}
	}
}

func boolean(into *bool) func(setting) {
	return func(s setting) {
		*into = s.text() == "true"
		if !*into && s.text() != "false" {
			s.refuse(fmt.Sprintf("unknown value %q", s.text()), "write true or false")
		}
	}
}

func list(into *[]string) func(setting) {
	return func(s setting) {
		if json.Unmarshal(s.raw, into) != nil {
			*into = nil
			s.refuse("this is no list of names", "write it as [first, second]")
		}
	}
}

// maxDuration keeps sums of durations far from overflow.
const maxDuration = 365 * 24 * time.Hour

func duration(into *metav1.Duration, least time.Duration) func(setting) {
	return func(s setting) {
		switch d, err := time.ParseDuration(s.text()); {
		case err != nil:
			s.refuse(fmt.Sprintf("%q is no duration", s.text()), "write a number and a unit with no space, such as 90s, 10m or 1h30m; a day is 24h")
		case d < least || d > maxDuration:
			s.refuse(fmt.Sprintf("%s is out of range", d), fmt.Sprintf("write a duration from %s to %.0fh", least, maxDuration.Hours()))
		default:
			into.Duration = d
		}
	}
}

func amount(into *intstr.IntOrString) func(setting) {
	return func(s setting) {
		digits, percent := strings.CutSuffix(s.text(), "%")
		switch n, err := strconv.ParseInt(digits, 10, 32); {
		case err != nil || n < 0 || percent && n > 100:
			s.refuse(fmt.Sprintf("%q is no number of nodes", s.text()), "write a whole number such as 2, or a percentage from 0% to 100%")
		case percent:
			*into = intstr.FromString(fmt.Sprintf("%d%%", n))
		default:
			*into = intstr.FromInt32(int32(n))
		}
	}
}

func isZero(amount *intstr.IntOrString) bool { return ofHundred(amount) == 0 }

// ofHundred is the number, or the percentage, without its sign.
func ofHundred(amount *intstr.IntOrString) int {
	n, _ := intstr.GetScaledValueFromIntOrPercent(amount, 100, true)
	return n
}

func taint(into *corev1.Taint) func(setting) {
	const form = "write it as example.com/not-ready=value:NoSchedule, where the value is optional"
	return func(s setting) {
		pair, effect, _ := strings.Cut(s.text(), ":")
		key, value, _ := strings.Cut(pair, "=")
		t := corev1.Taint{Key: key, Value: value, Effect: corev1.TaintEffect(effect)}
		switch {
		case len(validation.IsQualifiedName(key)) > 0:
			s.refuse(fmt.Sprintf("%q is no valid taint key", key), form)
		case len(validation.IsValidLabelValue(value)) > 0:
			s.refuse(fmt.Sprintf("%q is no valid taint value", value), form)
		case t.Effect != corev1.TaintEffectNoSchedule && t.Effect != corev1.TaintEffectNoExecute:
			s.refuse(fmt.Sprintf("a gate needs the effect NoSchedule or NoExecute, and this has %q", effect), form)
		case strings.HasPrefix(key, "node.kubernetes.io/") || strings.HasPrefix(key, "node.cloudprovider.kubernetes.io/"):
			s.refuse("Kubernetes itself sets and removes this taint", "choose a key under a domain of your own")
		default:
			*into = t
		}
	}
}
