package config

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// Rule is one entry of gate.rules. It adds to what the nodes that it matches wait for.
type Rule struct {
	Nodes Selector `json:"nodes,omitzero"`
	// DaemonSets and AnyOf may be ours or another team's.
	DaemonSets []Key                 `json:"daemonSets,omitempty"`
	AnyOf      []Key                 `json:"anyOf,omitempty"`
	CSIDrivers []string              `json:"csiDrivers,omitempty"`
	Conditions []Condition           `json:"conditions,omitempty"`
	Resources  []corev1.ResourceName `json:"resources,omitempty"`
	// A timeout is zero unless the rule sets it.
	SchedulingTimeout metav1.Duration `json:"schedulingTimeout,omitzero"`
	ReadinessTimeout  metav1.Duration `json:"readinessTimeout,omitzero"`
}

// Waits reports whether the rule gives a node anything to wait for, and not only timeouts.
func (r Rule) Waits() bool {
	return len(r.DaemonSets)+len(r.AnyOf)+len(r.CSIDrivers)+len(r.Conditions)+len(r.Resources) > 0
}

// WaitsLike reports whether two rules differ in their timeouts at most.
func (r Rule) WaitsLike(other Rule) bool {
	return r.Nodes.Equal(other.Nodes) && slices.Equal(r.DaemonSets, other.DaemonSets) && slices.Equal(r.AnyOf, other.AnyOf) &&
		slices.Equal(r.CSIDrivers, other.CSIDrivers) && slices.Equal(r.Conditions, other.Conditions) && slices.Equal(r.Resources, other.Resources)
}

func (r Rule) names(key Key) bool {
	return slices.Contains(r.DaemonSets, key) || slices.Contains(r.AnyOf, key)
}

func (g Gate) names(key Key) bool {
	return slices.ContainsFunc(g.Rules, func(r Rule) bool { return r.names(key) })
}

// RulesFor lists the rules that match a node.
func (g Gate) RulesFor(node *corev1.Node) []Rule {
	return slices.DeleteFunc(slices.Clone(g.Rules), func(r Rule) bool { return !r.Nodes.Matches(node.Labels) })
}

// DriversFor lists the CSI drivers that a node waits for.
func (g Gate) DriversFor(node *corev1.Node) []string {
	return driversOf(g.CSIDrivers, g.RulesFor(node))
}

// Drivers lists the CSI drivers that some node waits for.
func (g Gate) Drivers() []string { return driversOf(g.CSIDrivers, g.Rules) }

func driversOf(everywhere []string, rules []Rule) []string {
	drivers := slices.Clone(everywhere)
	for _, rule := range rules {
		for _, driver := range rule.CSIDrivers {
			if !slices.Contains(drivers, driver) {
				drivers = append(drivers, driver)
			}
		}
	}
	return drivers
}

// Awaited lists the DaemonSets that some node waits for, ours and others', in order.
func (in *Input) Awaited() []Key {
	var keys []Key
	for _, ds := range in.DaemonSets {
		if ds.Required {
			keys = append(keys, ds.Key())
		}
	}
	for _, rule := range in.Gate.Rules {
		keys = slices.Concat(keys, rule.DaemonSets, rule.AnyOf)
	}
	slices.SortFunc(keys, Key.Compare)
	return slices.Compact(keys)
}

// Foreign lists the DaemonSets that rules name and the ConfigMap does not hold. They are only read.
func (in *Input) Foreign() []Key {
	return slices.DeleteFunc(in.Awaited(), func(key Key) bool {
		_, ours := in.Find(key)
		return ours
	})
}

// Regate holds the settings under gate.regate. Its zero value never gates a node again.
type Regate struct {
	AfterReboot bool `json:"afterReboot,omitempty"`
	// AfterUnready is zero for never.
	AfterUnready metav1.Duration    `json:"afterUnready,omitzero"`
	MaxNodes     intstr.IntOrString `json:"maxNodes"`
}

// On reports whether any open node can be gated again.
func (r Regate) On() bool { return r.AfterReboot || r.AfterUnready.Duration > 0 }

// Limit is how many nodes of a cluster may be gated again at one time. A percentage rounds down, but not to zero.
func (r Regate) Limit(nodes int) int {
	limit, _ := intstr.GetScaledValueFromIntOrPercent(&r.MaxNodes, nodes, false) // it has been validated
	return max(1, limit)
}
