package config

import (
	"fmt"

	yamlv3 "go.yaml.in/yaml/v3"
)

// The limits keep a hostile or runaway file from costing time or memory.
const (
	maxBytes = 1 << 20 // of all keys together, which is also a ConfigMap's own limit
	maxDepth = 100     // of nested maps and lists
	// maxNodes counts keys and values with every alias expanded. A long value
	// counts once for each nodeBytes, so that aliases cannot multiply it either.
	maxNodes  = 500_000
	nodeBytes = 32
)

func (r *reader) withinLimits(doc Document) bool {
	var walk func(node *yamlv3.Node, depth int) *Problem
	walk = func(node *yamlv3.Node, depth int) *Problem {
		r.nodesLeft -= 1 + len(node.Value)/nodeBytes
		switch {
		case depth > maxDepth:
			return &Problem{
				Line:  node.Line,
				Cause: fmt.Sprintf("values are nested more than %d deep", maxDepth),
				Mend:  "flatten them, or remove an alias that refers to itself",
			}
		case r.nodesLeft < 0:
			return &Problem{
				Line:  node.Line,
				Cause: fmt.Sprintf("the input has more than %d values once its aliases are expanded", maxNodes),
				Mend:  "use fewer aliases",
			}
		case node.Alias != nil:
			return walk(node.Alias, depth+1)
		}
		for _, child := range node.Content {
			if p := walk(child, depth+1); p != nil {
				return p
			}
		}
		return nil
	}
	p := walk(doc.tree, 0)
	if p != nil {
		p.Key, p.Line = doc.key, doc.offset+p.Line
		r.problems = append(r.problems, *p)
	}
	return p == nil
}
