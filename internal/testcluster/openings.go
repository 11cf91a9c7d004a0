package testcluster

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// opening is the removal of a gate, and what must have come before it.
type opening struct {
	node    string
	version uint64
	// required has, for each thing that the node waited for, the DaemonSets of which one will do.
	required [][]string
}

func (p *Promises) opened(before, after *corev1.Node) {
	gate := p.input.Gate
	if others := slices.DeleteFunc(slices.Clone(before.Spec.Taints), gate.Is); !equality.Semantic.DeepEqual(others, after.Spec.Taints) {
		p.breaks("Gate: the other taints of %s went from %v to %v", after.Name, others, after.Spec.Taints)
	}
	o := opening{node: after.Name, version: version(after)}
	for _, ds := range p.input.DaemonSets {
		if ds.Required && (p.selects(ds.Key(), after) || gate.IfIneligible == config.IneligibleHold) {
			o.required = append(o.required, []string{ds.Manifest.Name})
		}
	}
	for _, rule := range gate.Rules {
		if selector, err := labels.Parse(rule.Nodes.String()); err == nil && selector.Matches(labels.Set(after.Labels)) {
			o.required = append(o.required, p.requiredBy(rule, after)...)
		}
	}
	p.openings = append(p.openings, o)
}

func (p *Promises) requiredBy(rule config.Rule, node *corev1.Node) [][]string {
	groups := [][]config.Key{rule.AnyOf}
	for _, key := range rule.DaemonSets {
		groups = append(groups, []config.Key{key})
	}
	var required [][]string
	for _, group := range groups {
		var names []string
		for _, key := range group {
			if rule.Nodes.String() != "" || p.selects(key, node) {
				names = append(names, key.Name)
			}
		}
		if names != nil {
			required = append(required, names)
		}
	}
	return required
}

// selects is also true for a DaemonSet that does not exist.
func (p *Promises) selects(key config.Key, node *corev1.Node) bool {
	ds, err := p.cluster.informers.Apps().V1().DaemonSets().Lister().DaemonSets(key.Namespace).Get(key.Name)
	if entry, ours := p.input.Find(key); ours {
		ds, err = entry.Manifest, nil
	}
	return err != nil || labels.SelectorFromSet(ds.Spec.Template.Spec.NodeSelector).Matches(labels.Set(node.Labels))
}

func (p *Promises) earlyOpenings() []string {
	var found []string
	for _, o := range p.openings {
		servedBefore := func(name string) bool {
			served := p.fleet(name).served[o.node]
			return served != 0 && served <= o.version
		}
		for _, anyOf := range o.required {
			if !slices.ContainsFunc(anyOf, servedBefore) {
				found = append(found, fmt.Sprintf("Gate: %s opened before %v was Ready there", o.node, anyOf))
			}
		}
	}
	return found
}
