package config

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
)

// readRules needs the manifests, since a rule can name one of our DaemonSets without its namespace.
func (s setting) readRules(in *Input) {
	in.Gate.Rules = []Rule{}
	entries := s.items("this is not a list of rules", "start each rule with a dash, as in `- daemonSets: [kube-system/aws-node]`")
	if len(entries) > 0 && s.refuseTags() {
		return
	}
	for _, entry := range entries {
		var rule Rule
		if entry.readWhole(fields{
			"nodes":             selector(&rule.Nodes),
			"daemonSets":        each(&rule.DaemonSets, func(s setting) Key { return s.daemonSet(in) }),
			"anyOf":             each(&rule.AnyOf, func(s setting) Key { return s.daemonSet(in) }),
			"csiDrivers":        each(&rule.CSIDrivers, setting.driver),
			"conditions":        each(&rule.Conditions, setting.condition),
			"resources":         each(&rule.Resources, setting.resource),
			"schedulingTimeout": duration(&rule.SchedulingTimeout, time.Second),
			"readinessTimeout":  duration(&rule.ReadinessTimeout, time.Second),
		}) {
			entry.checkRule(rule)
		}
		in.Gate.Rules = append(in.Gate.Rules, rule)
	}
}

// checkRule refuses a rule that would ask for less than it seems to, as when a file is cut short.
func (s setting) checkRule(rule Rule) {
	if rule.Nodes.IsZero() && s.has("nodes") {
		s.child("nodes", nil).refuse("the selector is empty", "write one, or remove the field to match every node")
		return
	}
	if !rule.Waits() && rule.SchedulingTimeout.Duration+rule.ReadinessTimeout.Duration == 0 {
		s.refuse("this rule asks for nothing", "add daemonSets, anyOf, csiDrivers, conditions, resources or a timeout to it, or remove it")
	}
}

func (s setting) readRegate(r *Regate) {
	r.MaxNodes = intstr.FromString("10%")
	s.read(fields{
		"afterReboot":  boolean(&r.AfterReboot),
		"afterUnready": duration(&r.AfterUnready, 0),
		"maxNodes":     amount(&r.MaxNodes),
	})
	if unready := r.AfterUnready.Duration; unready > 0 && unready < time.Second {
		s.child("afterUnready", nil).refuse(fmt.Sprintf("%s is too short", unready), "write a duration of 1s or more, or 0s for never")
	}
	if isZero(&r.MaxNodes) {
		s.child("maxNodes", nil).refuse("the limit must allow at least one node", "raise it, or remove regate to gate no node again")
	}
	if !r.On() {
		*r = Regate{}
	}
}

// items returns the entries of a list.
func (s setting) items(cause, mend string) []setting {
	var raws []json.RawMessage
	if json.Unmarshal(s.raw, &raws) != nil {
		s.refuse(cause, mend)
	}
	items := make([]setting, len(raws))
	for i, raw := range raws {
		items[i] = setting{r: s.r, doc: s.doc, path: fmt.Sprintf("%s[%d]", s.path, i), raw: raw}
	}
	return items
}

// each reads a list, and keeps a value that is repeated once.
func each[T comparable](into *[]T, read func(setting) T) func(setting) {
	return func(s setting) {
		for _, item := range s.items("this is not a list", "write it as [first, second]") {
			if value := read(item); !slices.Contains(*into, value) {
				*into = append(*into, value)
			}
		}
	}
}

func selector(into *Selector) func(setting) {
	const form = "write it as for `kubectl -l`, such as `pool=gpu` or `\"pool in (a, b), !spot\"`"
	return func(s setting) {
		if !s.isText() {
			s.refuse("a selector is one line of text", form)
		} else if into.UnmarshalText([]byte(s.text())) != nil {
			s.refuse(fmt.Sprintf("invalid selector %q", s.text()), form)
		}
	}
}

func (s setting) daemonSet(in *Input) Key {
	const form = "write another team's DaemonSet as NAMESPACE/NAME"
	namespace, name, qualified := strings.Cut(s.text(), "/")
	if qualified {
		if len(validation.IsDNS1123Label(namespace))+len(validation.IsDNS1123Subdomain(name)) > 0 {
			s.refuse(fmt.Sprintf("invalid DaemonSet name %q", s.text()), form+", in lower case, with a comma between two names")
		}
		return Key{Namespace: namespace, Name: name}
	}
	ds, problem := in.resolve(s.text())
	if ds == nil {
		s.refuse(problem.Cause, problem.Mend+", or "+form)
		return Key{}
	}
	return ds.Key()
}

func (s setting) driver() string {
	if !s.isText() || len(validation.IsDNS1123Subdomain(strings.ToLower(s.text()))) > 0 {
		s.refuse(fmt.Sprintf("%q is no CSI driver name", s.text()), "write the name that `kubectl get csidrivers` shows")
	}
	return s.text()
}

func (s setting) condition() (c Condition) {
	if err := c.UnmarshalText([]byte(s.text())); err != nil {
		s.refuse(err.Error(), "write TYPE=STATUS or TYPE!=STATUS, such as GPUHealthy=True; the status is True, False or Unknown")
	}
	return c
}

func (s setting) resource() corev1.ResourceName {
	if !s.isText() || len(validation.IsQualifiedName(s.text())) > 0 {
		s.refuse(fmt.Sprintf("invalid resource name %q", s.text()), "write only the name that `kubectl describe node` lists under Allocatable, such as nvidia.com/gpu")
	}
	return corev1.ResourceName(s.text())
}

func (s setting) isText() bool { return strings.HasPrefix(string(s.raw), `"`) }
