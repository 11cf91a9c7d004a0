package config

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// CheckChange refuses input that silently drops a DaemonSet which the gate waits for, or the
// gate's rules: a truncated ConfigMap must not open nodes. Its error is a [Problems].
func CheckChange(last, next *Input) error {
	if last == nil {
		return nil
	}
	var problems Problems
	if len(last.Gate.Rules) > 0 && next.Gate.Rules == nil {
		problems = append(problems, Problem{
			Key: SettingsKey, Cause: "the gate has rules, and the ConfigMap no longer sets gate.rules",
			Mend: "put them back, or write `rules: []` under gate to remove them all",
		})
	}
	for _, ds := range last.DaemonSets {
		if _, stays := next.Find(ds.Key()); stays {
			continue
		}
		switch {
		case ds.Required && len(next.Gate.Require) == 0:
			problems = append(problems, Problem{
				Cause: fmt.Sprintf("DaemonSet %s is required by the gate, and has left the ConfigMap", ds.Key()), Mend: "put it back, or " + next.wayToDrop(),
			})
		// Nobody would place its pods on gated nodes any more.
		case last.Gate.names(ds.Key()) && next.Gate.names(ds.Key()):
			problems = append(problems, Problem{
				Cause: fmt.Sprintf("DaemonSet %s is named in gate.rules, and has left the ConfigMap", ds.Key()),
				Mend:  "put it back, or take it out of the rules to release it; a later change can name it again",
			})
		}
	}
	if len(problems) > 0 {
		return problems
	}
	return nil
}

func (in *Input) wayToDrop() string {
	var staying []string
	for _, ds := range in.DaemonSets {
		if ds.Required {
			staying = append(staying, ds.Key().String())
		}
	}
	switch {
	case len(staying) > 0:
		return fmt.Sprintf("set gate.require: [%s] in %s to release it", strings.Join(staying, ", "), SettingsKey)
	case len(in.DaemonSets) > 0:
		return "first name it in a rule, and then remove it from the ConfigMap and from that rule together"
	default:
		return "run `ds-readiness-controller release` first"
	}
}

// CheckTaint refuses input that falls back to the default taint key, as it does when the settings
// are forgotten, while some node has the key that was in use. Its error is a [Problems].
func CheckTaint(last, next *Input, nodes []*corev1.Node) error {
	if last == nil || !next.TaintOmitted || last.Gate.Taint.Key == next.Gate.Taint.Key {
		return nil
	}
	for _, node := range nodes {
		if last.Gate.Closes(node) {
			return Problems{{
				Key:   SettingsKey,
				Cause: fmt.Sprintf("the ConfigMap no longer sets gate.taint, so nothing would open the nodes that have the taint %s", last.Gate.Taint.Key),
				Mend:  fmt.Sprintf("put it back, or write `taint: %s` under gate to change the key", next.Gate.Taint.ToString()),
			}}
		}
	}
	return nil
}
