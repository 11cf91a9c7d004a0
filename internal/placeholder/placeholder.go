// Package placeholder puts what a check is about into its query or its URL.
//
// A placeholder is $NAME or ${NAME}, and $$ stands for a dollar sign. Each value
// is escaped for the place where it stands, so none can change the text around it.
package placeholder

import (
	"fmt"
	"regexp"
	"strings"
)

// Subject is what a check is about. Its JSON form is the body of an HTTP check.
type Subject struct {
	Namespace string `json:"namespace"`
	DaemonSet string `json:"daemonSet"`
	Revision  string `json:"revision"`
	Step      string `json:"step"`
	// Nodes have the revision, from this step or from an earlier one.
	Nodes []string `json:"nodes"`
	// Pods are the revision's pods on those nodes.
	Pods []string `json:"pods"`
}

// Example stands in for a real subject, to find the mistakes in a text before it is used.
var Example = Subject{Namespace: "namespace", DaemonSet: "daemonset", Revision: "revision", Step: "1", Nodes: []string{"a", "b"}, Pods: []string{"c", "d"}}

// Error is a mistake in a query or a URL.
type Error struct{ Cause, Fix string }

func (e *Error) Error() string { return e.Cause + "; " + e.Fix }

// These placeholders stand for lists.
const nodesName, podsName = "nodes", "pods"

// A digit starts no name, as $1 is a group in label_replace. Anything else after ${ is meant as a placeholder, even if it is malformed.
var pattern = regexp.MustCompile(`\$\$|\$\{\D[^}]*\}?|\$[a-zA-Z_]\w*`)

// escaper writes the values of one placeholder.
type escaper func(name string, values []string) (string, *Error)

func (s Subject) expand(text string, escape escaper) (string, *Error) {
	values := map[string][]string{
		"namespace": {s.Namespace}, "daemonset": {s.DaemonSet}, "revision": {s.Revision}, "step": {s.Step}, nodesName: s.Nodes, podsName: s.Pods,
	}
	var mistake *Error
	expanded := pattern.ReplaceAllStringFunc(text, func(match string) string {
		if match == "$$" {
			return "$"
		}
		name := match[1:]
		if inner, closed := strings.CutSuffix(name, "}"); closed {
			name = inner[1:]
		}
		if _, known := values[name]; !known {
			mistake = &Error{fmt.Sprintf("unknown placeholder %s", match), "write $namespace, $daemonset, $revision, $step, $nodes or $pods, or $$ for a dollar sign"}
			return match
		}
		escaped, err := escape(name, values[name])
		if err != nil {
			mistake = err
		}
		return escaped
	})
	return expanded, mistake
}

func joinEscaped(values []string, escape func(string) string, separator string) string {
	escaped := make([]string, len(values))
	for i, value := range values {
		escaped[i] = escape(value)
	}
	return strings.Join(escaped, separator)
}
