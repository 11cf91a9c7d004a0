package plan

// Nodes that have the same values for the labels of canaryPer are a group. A release
// can work in one group and fail in another, as when its image lacks an architecture.

import (
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"
)

// group is the values of those labels. No value can have a comma.
type group string

func (p *planner) groupOf(n *nodeState) group {
	var values []string
	for _, key := range p.staging.CanaryPer {
		values = append(values, n.Node.Labels[key])
	}
	return group(strings.Join(values, ","))
}

func (p *planner) groupsOf(nodes []*nodeState) sets.Set[group] {
	groups := sets.New[group]()
	for _, n := range nodes {
		groups.Insert(p.groupOf(n))
	}
	return groups
}

// spreadOverGroups makes the canary need a node of each group that has a usable one. While a
// group lacks its canary they start one after another, so that a bad release costs one node.
func (p *planner) spreadOverGroups(c *canary, usable []*nodeState) {
	tried := p.groupsOf(c.nodes)
	c.groups = tried.Union(p.groupsOf(usable))
	lacking := c.groups.Len() - tried.Len()
	if lacking == 0 || c.groups.Len() == 1 {
		return
	}
	c.choices = filter(c.choices, func(n *nodeState) bool { return !tried.Has(p.groupOf(n)) })
	c.wanted, c.more = max(c.wanted, len(c.nodes)+lacking), 0
	if count(c.nodes, (*nodeState).isUpdated) == len(c.nodes) {
		c.more = 1
	}
}

// preferFirstStep leaves out the choices that the first step does not cover, in each group where it covers one.
func (p *planner) preferFirstStep(f *fleet, choices []*nodeState) []*nodeState {
	first, exists := p.nextStep(f, Steps{})
	if !exists || !p.staging.CanarySelector.IsZero() {
		return choices
	}
	inFirst := func(n *nodeState) bool { return selects(p.staging.Steps[0], first.Value, n) }
	covered := p.groupsOf(filter(choices, func(n *nodeState) bool { return inFirst(n) && n.isOutdated() }))
	others := filter(choices, func(n *nodeState) bool { return !inFirst(n) && !covered.Has(p.groupOf(n)) })
	return slices.Concat(filter(choices, inFirst), others)
}
